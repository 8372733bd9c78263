#include "cpu/bank.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "formats/block_scales.hpp"
#include "formats/registry.hpp"

namespace moeq {
namespace {

using cpu::kPanelRows;

int64_t packed_row_bytes(const Weights& weights) {
    return round_up(weights.format.row_bytes(weights.shape.cols), weights.format.info().block_bytes);
}

}  // namespace

Bank Bank::view(const Weights& weights) {
    Bank bank;
    bank.format = weights.format;
    bank.shape = weights.shape;
    bank.row_bytes = weights.format.row_bytes(weights.shape.cols);
    bank.owner = weights.owner;
    for (int64_t e = 0; e < weights.shape.experts; ++e) {
        bank.experts.push_back(reinterpret_cast<const uint8_t*>(weights.expert(e).data()));
    }
    if (weights.format.has_block_scales()) {
        const BlockShape block = scale_block(weights);
        bank.scales.assign(weights.scales.begin(), weights.scales.end());
        bank.scale_row_shift = std::countr_zero(static_cast<uint64_t>(block.rows));
        bank.scale_col_shift = std::countr_zero(static_cast<uint64_t>(block.cols));
    }
    return bank;
}

int64_t Bank::packed_bytes(const Weights& weights) {
    return weights.shape.experts * round_up(weights.shape.rows, kPanelRows) * packed_row_bytes(weights);
}

Bank Bank::pack(const Weights& weights, const cpu::Device& device, const PackOptions& options) {
    const Bank source = view(weights);
    Bank bank = source;
    bank.packed = true;
    bank.owner = nullptr;
    bank.row_bytes = packed_row_bytes(weights);
    bank.memory = Pages(packed_bytes(weights), "packed weights");

    const int64_t panels = bank.panels();
    const int64_t panel_bytes = bank.row_bytes * kPanelRows;
    for (int64_t e = 0; e < bank.shape.experts; ++e) bank.experts[e] = bank.memory.data() + e * panels * panel_bytes;

    // In slabs, so that a loader holds little of the source at a time. A share spans huge pages, or threads would
    // queue for each other's page faults.
    constexpr int64_t kShareBytes = 4 << 20;
    const int64_t share = ceil_div(kShareBytes, panel_bytes);
    const int64_t total = bank.shape.experts * panels;
    const auto pack_panel = device.path.common->packers[bank.format.info().index()].panel;
    for (int64_t begin = 0; begin < total; begin += share * device.threads) {
        const int64_t end = std::min(total, begin + share * device.threads);
        device.split(end - begin, ceil_div(share, 16), [&](int64_t first, int64_t last) {
            for (int64_t i = begin + first; i < begin + last; ++i) {
                pack_panel(source.panel(i / panels, i % panels), bank.memory.data() + i * panel_bytes);
            }
        });
        for (int64_t e = begin / panels; options.consumed && e * panels < end; ++e) {
            const auto offset = [&](int64_t i) {
                return std::clamp<int64_t>((i - e * panels) * kPanelRows, 0, bank.shape.rows) * source.row_bytes;
            };
            options.consumed(weights.expert(e).subspan(offset(begin), offset(end) - offset(begin)));
        }
    }
    return bank;
}

cpu::Panel Bank::panel(int64_t expert, int64_t index) const {
    const int64_t first_row = index * kPanelRows;
    const float* row_scales = nullptr;
    if (!scales.empty()) {
        const int64_t scale_rows = ((shape.rows - 1) >> scale_row_shift) + 1;
        const int64_t scale_cols = ((shape.cols - 1) >> scale_col_shift) + 1;
        row_scales = &scales[(expert * scale_rows + (first_row >> scale_row_shift)) * scale_cols];
    }
    return {
        .data = experts[expert] + first_row * row_bytes,
        .packed = packed,
        .rows = static_cast<int>(std::min<int64_t>(kPanelRows, shape.rows - first_row)),
        .row_bytes = row_bytes,
        .cols = shape.cols,
        .scales = row_scales,
        .scale_shift = scale_col_shift,
    };
}

void Bank::unpack(int64_t expert, uint8_t* out) const {
    const int64_t source_row_bytes = format.row_bytes(shape.cols);
    for (int64_t row = 0; row < shape.rows; ++row, out += source_row_bytes) {
        const uint8_t* data = panel(expert, row / kPanelRows).data;
        for (int64_t offset = 0; offset < source_row_bytes;) {
            for (const auto [unit, count] : format.info().fields) {
                for (int i = 0; i < count && offset < source_row_bytes; ++i, offset += unit) {
                    std::memcpy(out + offset, data + offset * kPanelRows + row % kPanelRows * unit,
                                std::min<int64_t>(unit, source_row_bytes - offset));
                }
            }
        }
    }
}

}  // namespace moeq
