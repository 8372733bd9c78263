#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/device.hpp"
#include "cpu/path.hpp"
#include "cpu/scale_table.hpp"
#include "formats/registry.hpp"
#include "moeq/weights.hpp"
#include "support/pages.hpp"

namespace moeq {

namespace gpu {
class Resident;
}

/// Weights that CPU kernels can read: packed panels, or the caller's bytes. Every path reads the same packing.
struct Bank {
    Format format;
    const FormatInfo* kernels = nullptr;  ///< The format, or its variant for these weights.
    Shape shape;
    bool packed = false;
    RowLayout source;
    int64_t panel_stride = 0;
    std::vector<const uint8_t*> experts;
    Pages memory;                       ///< If packed.
    std::shared_ptr<const void> owner;  ///< If not.
    cpu::ScaleTable scales;
    std::vector<float> expert_scales;
    /// If the weights are on a GPU. Then only the description above is left here.
    std::shared_ptr<const gpu::Resident> resident;

    /// The weights must be valid.
    static Bank view(const Weights& weights, const cpu::Device& device);
    static Bank pack(const Weights& weights, const cpu::Device& device, const PackOptions& options);
    static int64_t packed_bytes(const Weights& weights);

    /// Of a packed bank.
    int64_t bytes() const {
        return std::ssize(expert_scales) * 4 + scales.bytes() + static_cast<int64_t>(memory.size());
    }
    int64_t panels() const { return ceil_div(shape.rows, cpu::kPanelRows); }
    cpu::Panel panel(int64_t expert, int64_t index) const {
        const auto rows = static_cast<int>(std::min<int64_t>(cpu::kPanelRows, shape.rows - index * cpu::kPanelRows));
        return {experts[expert] + index * panel_stride, packed ? nullptr : &source, rows, shape.cols,
                scales.panel(expert, index)};
    }
    /// Writes the source bytes of an expert, from its packed panels.
    void unpack(const uint8_t* panels, uint8_t* out) const;
};

}  // namespace moeq
