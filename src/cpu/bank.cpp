#include "cpu/bank.hpp"

#include <algorithm>
#include <cstring>

#include "formats/side_scales.hpp"

namespace moeq {
namespace {

using cpu::kPanelRows;

int64_t packed_panel_bytes(const Weights& weights) {
    return round_up(weights.format.row_bytes(weights.shape.cols), weights.format.info().block_bytes) * kPanelRows;
}

Bank view_without_scales(const Weights& weights) {
    Bank bank;
    bank.format = weights.format;
    bank.kernels = &kernel_format(weights);
    bank.shape = weights.shape;
    bank.source = RowLayout(weights);
    bank.panel_stride = bank.source.row_offset(kPanelRows);
    bank.expert_scales.assign(weights.expert_scales.begin(), weights.expert_scales.end());
    for (int64_t e = 0; e < weights.shape.experts; ++e) {
        bank.experts.push_back(reinterpret_cast<const uint8_t*>(weights.expert(e).data()));
    }
    return bank;
}

/// The bytes of an expert that only its panels from `first` to `end` need. Those may lie outside the expert.
std::span<const std::byte> source_of(const Bank& source, int64_t expert, int64_t first, int64_t end) {
    const auto offset = [&](int64_t panel) {
        if (panel >= source.panels()) return source.source.extent;
        return source.source.order == Layout::rows ? std::max<int64_t>(panel, 0) * source.panel_stride : 0;
    };
    return std::as_bytes(std::span(source.experts[expert] + offset(first), offset(end) - offset(first)));
}

}  // namespace

Bank Bank::view(const Weights& weights, const cpu::Device& device) {
    Bank bank = view_without_scales(weights);
    bank.owner = weights.owner;
    bank.scales = {weights, device, false};
    return bank;
}

int64_t Bank::packed_bytes(const Weights& weights) {
    return weights.shape.experts * ceil_div(weights.shape.rows, kPanelRows) * packed_panel_bytes(weights) +
           cpu::ScaleTable::copied_bytes(weights) + static_cast<int64_t>(weights.expert_scales.size_bytes());
}

Bank Bank::pack(const Weights& weights, const cpu::Device& device, const PackOptions& options) {
    const Bank source = view_without_scales(weights);
    const int64_t panels = source.panels();
    const int64_t total = source.shape.experts * panels;
    const int64_t panel_bytes = packed_panel_bytes(weights);
    Bank bank = source;
    bank.packed = true;
    bank.panel_stride = panel_bytes;
    bank.memory = Pages(total * panel_bytes, "packed weights");
    bank.scales = {weights, device, true};
    for (int64_t e = 0; e < bank.shape.experts; ++e) {
        bank.experts[e] = bank.memory.data() + e * panels * panel_bytes;
        if (options.consumed && weights.format.has_block_scales()) options.consumed(ScaleGrid(weights).expert(e));
    }

    // In slabs, so that a loader holds little of the source at a time. A share spans huge pages, or threads would
    // queue for each other's page faults.
    constexpr int64_t kShareBytes = 4 << 20;
    const int64_t share = ceil_div(kShareBytes, panel_bytes);
    const auto pack_panel = device.path.common->packers[bank.kernels->index()].panel;
    for (int64_t begin = 0; begin < total; begin += share * device.threads) {
        const int64_t end = std::min(total, begin + share * device.threads);
        device.split(end - begin, ceil_div(share, 16), [&](int64_t first, int64_t last) {
            for (int64_t i = begin + first; i < begin + last; ++i) {
                pack_panel(source.panel(i / panels, i % panels), bank.memory.data() + i * panel_bytes);
            }
        });
        for (int64_t e = begin / panels; options.consumed && e * panels < end; ++e) {
            options.consumed(source_of(source, e, begin - e * panels, end - e * panels));
        }
    }
    return bank;
}

void Bank::unpack(const uint8_t* panels, uint8_t* out) const {
    for (int64_t row = 0; row < shape.rows; ++row, out += source.row_bytes) {
        const uint8_t* data = panels + row / kPanelRows * panel_stride;
        for (int64_t offset = 0; offset < source.row_bytes;) {
            for (const auto [unit, count, dealt_bits] : kernels->fields) {
                for (int i = 0; i < count && offset < source.row_bytes; ++i, offset += unit) {
                    const uint8_t* from = data + offset * kPanelRows + row % kPanelRows * unit;
                    if (dealt_bits != 0) {
                        store(out + offset, format::undeal(load<uint32_t>(from), dealt_bits));
                    } else {
                        std::memcpy(out + offset, from, std::min<int64_t>(unit, source.row_bytes - offset));
                    }
                }
            }
        }
    }
}

}  // namespace moeq
