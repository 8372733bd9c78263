#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cpu/device.hpp"
#include "cpu/path.hpp"
#include "moeq/weights.hpp"
#include "support/pages.hpp"

namespace moeq {

/// Weights that CPU kernels can read: packed panels, or the caller's bytes. Every path reads the same packing.
struct Bank {
    Format format;
    Shape shape;
    bool packed = false;
    int64_t row_bytes = 0;  ///< With the padding to whole blocks, if packed.
    std::vector<const uint8_t*> experts;
    Pages memory;                       ///< If packed.
    std::shared_ptr<const void> owner;  ///< If not.

    std::vector<float> scales;
    int scale_row_shift = 0;
    int scale_col_shift = 0;

    /// The weights must be valid.
    static Bank view(const Weights& weights);
    static Bank pack(const Weights& weights, const cpu::Device& device, const PackOptions& options);
    static int64_t packed_bytes(const Weights& weights);

    int64_t panels() const { return ceil_div(shape.rows, cpu::kPanelRows); }
    cpu::Panel panel(int64_t expert, int64_t index) const;
    /// Writes a packed expert's source bytes.
    void unpack(int64_t expert, uint8_t* out) const;
};

}  // namespace moeq
