#pragma once

// `Weights::scales`, with the defaults filled in.

#include "formats/registry.hpp"
#include "moeq/weights.hpp"
#include "support/arithmetic.hpp"

namespace moeq {

inline BlockShape scale_block(const Weights& weights) {
    const format::SideScales& usual = weights.format.info().side_scales;
    const auto [rows, cols] = weights.block;
    return {rows != 0 ? rows : usual.rows,
            cols != 0 ? cols : (usual.cols == format::kWholeRow ? weights.shape.cols : usual.cols)};
}

inline Shape scale_shape(const Weights& weights) {
    const BlockShape block = scale_block(weights);
    return {weights.shape.experts, ceil_div(weights.shape.rows, block.rows), ceil_div(weights.shape.cols, block.cols)};
}

/// Whether each step of 32 columns has one scale, as integer sums need.
inline bool has_scales_by_step(const Weights& weights) {
    const int64_t group = scale_block(weights).cols;
    return weights.group_index.empty() && (group % 32 == 0 || group >= weights.shape.cols);
}

/// Finds the scales of weights that have them.
struct ScaleGrid {
    const Scales& scales;
    BlockShape block;
    Shape shape;
    int64_t col_stride = scales.col_stride != 0 ? scales.col_stride : size_of(scales.type);
    int64_t row_stride = scales.row_stride != 0 ? scales.row_stride : shape.cols * col_stride;
    /// From an expert's first scale to the end of its last.
    int64_t extent = (shape.rows - 1) * row_stride + (shape.cols - 1) * col_stride + size_of(scales.type);
    int64_t expert_stride = scales.expert_stride != 0 ? scales.expert_stride : extent;

    explicit ScaleGrid(const Weights& weights)
        : scales(weights.scales), block(scale_block(weights)), shape(scale_shape(weights)) {}

    std::span<const std::byte> expert(int64_t index) const {
        return scales.expert_data.empty() ? scales.data.subspan(index * expert_stride, extent)
                                          : scales.expert_data[index];
    }
    const uint8_t* at(int64_t expert_index, int64_t row, int64_t col) const {
        return reinterpret_cast<const uint8_t*>(expert(expert_index).data()) + row * row_stride + col * col_stride;
    }
};

/// The zero points or the biases: [experts, rows, groups] with no gaps. Empty if there are neither.
struct GroupOffsets {
    std::span<const std::byte> data;
    int64_t size;  ///< Of one.

    explicit GroupOffsets(const Weights& weights)
        : data(weights.biases.empty() ? std::as_bytes(weights.zero_points) : weights.biases),
          size(weights.biases.empty() ? 1 : size_of(weights.scales.type)) {}

    const uint8_t* at(const Shape& grid, int64_t expert, int64_t row, int64_t group) const {
        return reinterpret_cast<const uint8_t*>(&data[((expert * grid.rows + row) * grid.cols + group) * size]);
    }
};

/// An expert's row of a table that is [cols] or [experts, cols]. Null if it is empty.
template <class T>
const T* columns_of(std::span<const T> table, int64_t cols, int64_t expert) {
    return table.empty() ? nullptr : table.data() + expert * cols % std::ssize(table);
}

/// Null if the groups are runs of columns.
inline const int32_t* group_index_of(const Weights& weights, int64_t expert) {
    return columns_of(weights.group_index, weights.shape.cols, expert);
}

}  // namespace moeq
