#include "weights/bank.hpp"

#include <algorithm>

#include "formats/side_scales.hpp"
#include "support/interrupts.hpp"

namespace moeq {
namespace {

using panels::kPanelRows;

int64_t packed_panel_bytes(const Weights& weights, const FormatInfo& kernels) {
    return ceil_div(weights.shape.cols, kernels.block_cols) * kernels.block_bytes * kPanelRows;
}

int64_t padded_input_scales(const Weights& weights) {
    return weights.input_scales.empty() ? 0
                                        : weights.shape.experts * round_up(weights.shape.cols, Bank::kInputScaleCols);
}

Bank view_without_scales(const Weights& weights) {
    Bank bank;
    bank.format = weights.format;
    bank.kernels = &kernel_format(weights);
    bank.shape = weights.shape;
    bank.source = RowLayout(weights);
    if (weights.format.has_block_scales()) bank.block = scale_block(weights);
    bank.panel_bytes = bank.source.row_offset(kPanelRows);
    bank.expert_scales.assign(weights.expert_scales.begin(), weights.expert_scales.end());
    bank.shares_input_scales = std::ssize(weights.input_scales) <= weights.shape.cols;
    bank.hadamard_block = weights.hadamard_block;
    bank.input_scales.resize(padded_input_scales(weights));
    for (int64_t e = 0, cols = weights.shape.cols; e < weights.shape.experts; ++e) {
        bank.in_source.push_back(reinterpret_cast<const uint8_t*>(weights.expert(e).data()));
        if (const float* factors = columns_of(weights.input_scales, cols, e))
            std::copy_n(factors, cols, &bank.input_scales[e * round_up(cols, Bank::kInputScaleCols)]);
    }
    return bank;
}

/// The bytes of an expert that only its panels from `first` to `end` need. Those may lie outside the expert.
std::span<const std::byte> source_of(const Bank& source, int64_t expert, int64_t first, int64_t end) {
    const auto offset = [&](int64_t panel) {
        if (panel >= source.panels()) return source.source.extent;
        return source.source.order == Layout::rows ? std::max<int64_t>(panel, 0) * source.panel_bytes : 0;
    };
    return std::as_bytes(std::span(source.in_source[expert] + offset(first), offset(end) - offset(first)));
}

}  // namespace

Bank Bank::view(const Weights& weights, const Workers& workers) {
    Bank bank = view_without_scales(weights);
    bank.owner = weights.owner;
    bank.scales = {weights, workers, false};
    return bank;
}

Bank Bank::on_loan(const Weights& weights, const panels::Packer& packer, const Workers& workers, const Lent* lent) {
    Bank bank = view(weights, workers);
    bank.packed = true;
    bank.packer = &packer;
    bank.in_source = {};
    bank.panel_bytes = packed_panel_bytes(weights, *bank.kernels);
    bank.lent = lent;
    return bank;
}

int64_t Bank::packed_bytes(const Weights& weights, const FormatInfo& kernels) {
    return weights.shape.experts * ceil_div(weights.shape.rows, kPanelRows) * packed_panel_bytes(weights, kernels) +
           panels::ScaleTable::copied_bytes(weights) +
           (std::ssize(weights.expert_scales) + padded_input_scales(weights)) * 4;
}

Bank Bank::pack(const Weights& weights, const FormatInfo& kernels, const panels::Packer& packer, const Workers& workers,
                const PackOptions& options) {
    const Bank source = view_without_scales(weights);
    const int64_t panels = source.panels();
    const int64_t total = source.shape.experts * panels;
    const int64_t panel_bytes = packed_panel_bytes(weights, kernels);
    Bank bank = source;
    bank.packed = true;
    bank.kernels = &kernels;
    bank.packer = &packer;
    bank.in_source.clear();
    bank.panel_bytes = panel_bytes;
    bank.memory = {workers.team, source.shape.experts, panels, panel_bytes, "packed weights"};
    bank.scales = {weights, workers, true};
    for (int64_t e = 0; e < bank.shape.experts; ++e) {
        if (options.consumed && weights.format.has_block_scales()) options.consumed(ScaleGrid(weights).expert(e));
    }

    // In slabs, so that a loader holds little of the source at a time. A share spans huge pages, or threads would
    // queue for each other's page faults.
    constexpr int64_t kShareBytes = 4 << 20;
    const int64_t share = ceil_div(kShareBytes, panel_bytes);
    for (int64_t begin = 0; begin < total; begin += share * workers.threads) {
        if (begin != 0) allow_interrupt();
        const int64_t end = std::min(total, begin + share * workers.threads);
        bank.memory.fill(workers, {begin, end}, [&](int64_t expert, int64_t panel, uint8_t* out) {
            bank.packer->panel(source.panel(expert, panel), out);
        });
        for (int64_t e = begin / panels; options.consumed && e * panels < end; ++e) {
            options.consumed(source_of(source, e, begin - e * panels, end - e * panels));
        }
    }
    return bank;
}

void Bank::copy_rows(int64_t expert, Interval rows, Interval bytes, uint8_t* out, const uint8_t* fetched) const {
    if (!packed || (lent != nullptr && !lent[expert].packed)) {
        return source.copy_rows(panel(expert, 0).data, rows.first, rows.size(), bytes.first, bytes.size(), out,
                                bytes.size());
    }
    if (!widened()) return unpack(expert, rows, bytes, out, fetched);
    // A piece at a time on the stack, since this runs in parallel regions, where nothing may throw.
    uint8_t wide[16 << 10];
    const int64_t size = format.block_bytes(), wide_size = kernels->block_bytes;
    const int64_t end_block = bytes.end / size, most_blocks = std::ssize(wide) / kPanelRows / wide_size;
    for (int64_t row = rows.first; row < rows.end; row += kPanelRows) {
        const Interval some{row, std::min(rows.end, row + kPanelRows)};
        for (int64_t block = bytes.first / size; block < end_block; block += most_blocks) {
            const int64_t blocks = std::min(most_blocks, end_block - block);
            unpack(expert, some, {block * wide_size, (block + blocks) * wide_size}, wide, fetched);
            uint8_t* to = out + (row - rows.first) * bytes.size() + block * size - bytes.first;
            for (int64_t i = 0; i < some.size(); ++i)
                kernels->narrow(wide + i * blocks * wide_size, blocks, to + i * bytes.size());
        }
    }
}

void Bank::unpack(int64_t expert, Interval rows, Interval bytes, uint8_t* out, const uint8_t* fetched) const {
    for (int64_t row = rows.first, count = 0; row < rows.end; row += count, out += count * bytes.size()) {
        const int64_t index = row / kPanelRows;
        count = std::min(rows.end, (index + 1) * kPanelRows) - row;
        packer->unpack({fetched != nullptr ? fetched + index * panel_bytes : panel(expert, index).data,
                        static_cast<int>(row % kPanelRows), static_cast<int>(count), bytes.first, bytes.size(), out});
    }
}

}  // namespace moeq
