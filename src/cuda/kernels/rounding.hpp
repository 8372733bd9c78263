#pragma once

// The activation quantizers. A warp rounds a chunk, and lane i has its columns from 4 i on.

#include "cuda/kernels/warp.hpp"
#include "quantize/rounding.hpp"

namespace moeq::cuda {

MOEQ_DEVICE int32_t largest_bits(const Quad& quad) {
    using rounding::magnitude_bits;
    return larger(larger(magnitude_bits(quad[0]), magnitude_bits(quad[1])),
                  larger(magnitude_bits(quad[2]), magnitude_bits(quad[3])));
}

struct RoundedQuad {
    uint32_t codes[4];
    Quad levels;  ///< What the codes stand for, before the scales.
    rounding::BlockScale scale;

    /// Of codes that are at most a byte.
    MOEQ_DEVICE uint32_t bytes() const { return codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24; }
};

template <Precision P>
MOEQ_DEVICE RoundedQuad round_quad(const Quad& quad, float row_scale) {
    constexpr int kLanes = activation_format(P).block_cols / 4;
    RoundedQuad rounded;
    rounded.scale = rounding::block_scale<P>(
        as_float(largest_over<kLanes>(largest_bits(quad))), row_scale,
        [&](auto f) { return sum_over<kLanes>(f(quad[0]) + f(quad[1]) + f(quad[2]) + f(quad[3])); });
    MOEQ_UNROLL
    for (int i = 0; i < 4; ++i) {
        const rounding::Rounded one = rounding::round_value<P>(quad[i] * rounded.scale.inverse);
        rounded.codes[i] = one.code;
        rounded.levels[i] = one.value;
    }
    return rounded;
}

/// For any precision but automatic and f32.
MOEQ_DEVICE RoundedQuad round_quad(Precision precision, const Quad& quad, float row_scale) {
    switch (precision) {
        case Precision::int8: return round_quad<Precision::int8>(quad, row_scale);
        case Precision::bf16: return round_quad<Precision::bf16>(quad, row_scale);
        case Precision::f16: return round_quad<Precision::f16>(quad, row_scale);
        case Precision::fp8: return round_quad<Precision::fp8>(quad, row_scale);
        case Precision::mxfp4: return round_quad<Precision::mxfp4>(quad, row_scale);
        default: return round_quad<Precision::nvfp4>(quad, row_scale);
    }
}

}  // namespace moeq::cuda
