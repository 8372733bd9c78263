#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "formats/registry.hpp"
#include "moeq/weights.hpp"
#include "threads/workers.hpp"
#include "weights/panel.hpp"
#include "weights/panel_array.hpp"
#include "weights/scale_table.hpp"

namespace moeq {

namespace gpu {
class Resident;
}

namespace stream {
class Stock;
}

/// The experts of one matrix, as packed panels, as the caller's bytes, or on loan from a cache.
struct Bank {
    /// Where a cache has an expert, while a stream::Loan holds it.
    struct Lent {
        const uint8_t* data;
        const uint8_t* scales;  ///< Null if the bank has them.
        bool packed;
    };

    /// Input scales are padded to a multiple of this, since a panel of one matrix is so many columns of the next.
    static constexpr int kInputScaleCols = panels::kPanelRows;

    Format format;
    const FormatInfo* kernels = nullptr;  ///< The format, or its variant for these weights.
    Shape shape;
    BlockShape block;  ///< Of the side scales, if there are any.
    bool packed = false;
    RowLayout source;
    int64_t panel_bytes = 0;                 ///< In the source, if the weights are not packed.
    panels::PanelArray memory;               ///< If packed.
    const panels::Packer* packer = nullptr;  ///< If packed.
    std::vector<const uint8_t*> in_source;   ///< If not: each expert.
    std::shared_ptr<const void> owner;
    panels::ScaleTable scales;
    std::vector<float> expert_scales;
    std::vector<float> input_scales;  ///< Empty, or [experts, cols] with zeros up to whole steps.
    bool shares_input_scales = true;  ///< Among its experts.
    int64_t hadamard_block = 0;
    /// If the weights are on a GPU. Then only the description above is left here.
    std::shared_ptr<const gpu::Resident> resident;
    /// If the weights are streamed: each expert, and what keeps that. They count as packed.
    const Lent* lent = nullptr;
    std::shared_ptr<stream::Stock> stock;

    /// The weights must be valid.
    static Bank view(const Weights& weights, const Workers& workers);
    /// `kernels` is their kernel_format, or that widened, and `packer` is for those.
    static Bank pack(const Weights& weights, const FormatInfo& kernels, const panels::Packer& packer,
                     const Workers& workers, const PackOptions& options);
    static Bank on_loan(const Weights& weights, const panels::Packer& packer, const Workers& workers, const Lent* lent);
    static int64_t packed_bytes(const Weights& weights, const FormatInfo& kernels);

    bool widened() const { return kernels->narrow != nullptr; }

    /// Of a packed bank.
    int64_t bytes() const {
        return (std::ssize(expert_scales) + std::ssize(input_scales)) * 4 + scales.bytes() + memory.bytes();
    }
    bool changes_inputs() const { return !input_scales.empty() || hadamard_block != 0; }
    int64_t panels() const { return ceil_div(shape.rows, panels::kPanelRows); }
    /// From this column on. Null if there are none.
    const float* input_scales_of(int64_t expert, int64_t col = 0) const {
        return input_scales.empty() ? nullptr : &input_scales[expert * round_up(shape.cols, kInputScaleCols) + col];
    }
    panels::Panel panel(int64_t expert, int64_t index) const {
        const auto rows =
            static_cast<int>(std::min<int64_t>(panels::kPanelRows, shape.rows - index * panels::kPanelRows));
        if (lent != nullptr) {
            const Lent& now = lent[expert];
            return {now.data + index * (now.packed ? panel_bytes : source.row_offset(panels::kPanelRows)),
                    now.packed ? nullptr : &source, rows, shape.cols,
                    scales.panel(expert, index, now.scales, now.packed)};
        }
        return {packed ? memory.at(expert, index) : in_source[expert] + index * panel_bytes, packed ? nullptr : &source,
                rows, shape.cols, scales.panel(expert, index)};
    }
    /// Writes some whole units of some rows of an expert, as Layout::rows has them, with no gaps. If the weights are on
    /// a GPU, `fetched` has the expert's panels.
    void copy_rows(int64_t expert, Interval rows, Interval bytes, uint8_t* out, const uint8_t* fetched = nullptr) const;

  private:
    void unpack(int64_t expert, Interval rows, Interval bytes, uint8_t* out, const uint8_t* fetched) const;
};

/// Null ones do not.
inline bool any_streams(std::initializer_list<const Bank*> banks) {
    return std::ranges::any_of(banks, [](const Bank* bank) { return bank != nullptr && bank->stock; });
}

}  // namespace moeq
