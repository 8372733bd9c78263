#pragma once

// How each precision picks its scales and rounds a value. The CPU and the GPU share this, so their codes are the same.

#include "formats/scalars.hpp"
#include "moeq/options.hpp"

namespace moeq {

struct ActivationFormat {
    int code_bits;
    int block_cols;  ///< 0 if there are no block scales.
    ScaleType scale_type;
    bool row_scale;
};

/// Of any precision but automatic and f32.
MOEQ_SHARED constexpr ActivationFormat activation_format(Precision precision) {
    switch (precision) {
        case Precision::int8: return {8, 32, ScaleType::f32, false};
        case Precision::fp8: return {8, 128, ScaleType::f32, false};
        case Precision::mxfp4: return {4, 32, ScaleType::e8m0, false};
        case Precision::nvfp4: return {4, 16, ScaleType::e4m3, true};
        default: return {16, 0, ScaleType::f32, precision == Precision::f16};
    }
}

namespace rounding {

/// A smaller range would have a subnormal scale, whose inverse overflows.
inline constexpr float kNegligible = 0x1p-115F;

/// As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
MOEQ_INLINE int32_t magnitude_bits(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }

MOEQ_INLINE float inverse_of(float scale) { return scale != 0 ? 1 / scale : 0; }

/// Of a precision that has one, from the row's largest magnitude.
MOEQ_INLINE float row_scale(Precision precision, float largest) {
    if (precision == Precision::nvfp4) {
        return largest < kNegligible * 1024 ? 0 : largest / (kLargestE2m1 * kLargestE4m3);
    }
    const int exponent = std::bit_cast<int32_t>(largest) >> 23;
    const bool fits = largest >= 0x1p-4F && largest <= 65504;
    return fits || largest == 0 || exponent == 255 ? 1 : std::bit_cast<float>(larger(exponent - 14, 1) << 23);
}

struct BlockScale {
    uint32_t stored;  ///< The bits, in the precision's scale type.
    float value;
    float inverse;  ///< What values are multiplied by to become codes.
};

/// The nearest E4M3 code and two on each side, nearest first so that it wins a tie.
MOEQ_INLINE BlockScale search_nvfp4_scale(float largest, float row_scale, auto sum_over_block) {
    const float to_row_units = inverse_of(row_scale);  // where squares stay in range
    const int nearest = f32_to_e4m3(largest / kLargestE2m1 * to_row_units) & 0x7F;
    int best = nearest;
    float least = std::numeric_limits<float>::infinity();
    for (int turn = 0; turn < 5; ++turn) {
        const int code = nearest + (turn % 2 == 0 ? turn / 2 : -(turn + 1) / 2);
        const float scale = e4m3_to_f32(code);
        const float inverse = inverse_of(scale * row_scale);
        const float error = sum_over_block([&](float value) {
            const float miss = value * to_row_units - scale * e2m1_to_f32(f32_to_e2m1(value * inverse));
            return miss * miss;
        });
        if (code < 0 || code >= 0x7F || !(error < least)) continue;
        best = code;
        least = error;
    }
    return {static_cast<uint32_t>(best), e4m3_to_f32(best), inverse_of(e4m3_to_f32(best) * row_scale)};
}

/// `sum_over_block(f)` adds f(value) over the block: each four in order, then those sums in pairs.
template <Precision P>
MOEQ_INLINE BlockScale block_scale(float largest, float row_scale, auto sum_over_block) {
    if constexpr (P == Precision::int8 || P == Precision::fp8) {
        constexpr float kTop = P == Precision::int8 ? 127 : kLargestE4m3;
        if (largest < (P == Precision::int8 ? 0x1p-119F : kNegligible)) return {};
        return {std::bit_cast<uint32_t>(largest / kTop), largest / kTop, kTop / largest};
    } else if constexpr (P == Precision::mxfp4) {
        constexpr uint32_t kFromRootOf2ToNextPower = 0x800000 - 0x3504F4;
        const auto bits = std::bit_cast<uint32_t>(largest);
        const uint32_t code = bits >> 23 == 255 ? 255 : larger((bits + kFromRootOf2ToNextPower) >> 23, 2U) - 2;
        return {code, e8m0_to_f32(code), 1 / e8m0_to_f32(code)};
    } else if constexpr (P == Precision::nvfp4) {
        return search_nvfp4_scale(largest, row_scale, sum_over_block);
    } else {
        return {0, 1, 1 / row_scale};
    }
}

struct Rounded {
    uint32_t code;
    float value;
};

template <Precision P>
MOEQ_INLINE Rounded round_value(float value) {
    if constexpr (P == Precision::int8) {
        constexpr float kRounder = 0x1.8p23F;
        return {std::bit_cast<uint32_t>(value + kRounder) & 255, (value + kRounder) - kRounder};
    } else if constexpr (P == Precision::fp8) {
        return {f32_to_e4m3(value), e4m3_to_f32(f32_to_e4m3(value))};
    } else if constexpr (P == Precision::bf16) {
        return {f32_to_bf16(value), bf16_to_f32(f32_to_bf16(value))};
    } else if constexpr (P == Precision::f16) {
        return {f32_to_f16(value), f16_to_f32(f32_to_f16(value))};
    } else {
        return {static_cast<uint32_t>(f32_to_e2m1(value)), e2m1_to_f32(f32_to_e2m1(value))};
    }
}

}  // namespace rounding
}  // namespace moeq
