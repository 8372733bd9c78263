#pragma once

#include "moeq/weights.hpp"
#include "support/arithmetic.hpp"

namespace moeq {

/// `weights.block` with its defaults filled in.
inline BlockShape scale_block(const Weights& weights) {
    constexpr int64_t kDefault = 128;
    const auto [rows, cols] = weights.block;
    return {rows != 0 ? rows : kDefault, cols != 0 ? cols : kDefault};
}

/// The shape of `weights.scales`.
inline Shape scale_shape(const Weights& weights) {
    const BlockShape block = scale_block(weights);
    return {weights.shape.experts, ceil_div(weights.shape.rows, block.rows), ceil_div(weights.shape.cols, block.cols)};
}

}  // namespace moeq
