#pragma once

// The small floating-point types, one value at a time.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "moeq/weights.hpp"
#include "support/arithmetic.hpp"

namespace moeq {

MOEQ_SHARED inline float f16_to_f32(uint16_t half) {
    const uint32_t sign = (half & 0x8000U) << 16;
    const uint32_t magnitude = half & 0x7FFFU;
    if (magnitude < 0x400) {
        return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
    }
    const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
    return std::bit_cast<float>(sign | ((magnitude << 13) + (rebias << 23)));
}

/// Rounds to nearest, ties to even.
MOEQ_SHARED inline uint16_t f32_to_f16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t sign = (bits >> 16) & 0x8000;
    const uint32_t magnitude = bits & 0x7FFFFFFF;
    if (magnitude > 0x7F800000) return sign | 0x7E00;
    if (magnitude >= std::bit_cast<uint32_t>(65536.0F)) return sign | 0x7C00;
    if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
        // Floats near 0.5 are spaced like f16 subnormals, so the addition rounds.
        return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FF);
    }
    return sign | ((magnitude - ((127U - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13);
}

MOEQ_SHARED inline float bf16_to_f32(uint16_t half) { return std::bit_cast<float>(uint32_t{half} << 16); }

MOEQ_SHARED inline uint16_t f32_to_bf16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return (value != value ? bits | 0x00400000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

/// FP8 E4M3 without infinities: bias 7, largest value 448.
MOEQ_SHARED constexpr float e4m3_to_f32(uint8_t code) {
    if ((code & 0x7F) == 0x7F) return std::numeric_limits<float>::quiet_NaN();
    const int exponent = (code >> 3) & 15;
    const int mantissa = code & 7;
    const float magnitude = static_cast<float>(exponent == 0 ? 2 * mantissa : (8 + mantissa) << exponent) * 0x1p-10F;
    return (code & 0x80) != 0 ? -magnitude : magnitude;
}

inline constexpr float kLargestE4m3 = 448;

/// Rounds to nearest, ties to even, and saturates.
MOEQ_SHARED inline uint8_t f32_to_e4m3(float value) {
    const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80;
    if (value != value) return sign | 0x7F;
    const float magnitude = smaller(std::abs(value), kLargestE4m3);
    if (magnitude < 0x1p-6F) return sign | (std::bit_cast<uint32_t>(magnitude + 0x1p14F) & 15);
    const auto bits = std::bit_cast<uint32_t>(magnitude);
    return sign | ((bits - ((127U - 7) << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20);
}

MOEQ_SHARED inline float e8m0_to_f32(uint8_t code) {
    return std::bit_cast<float>(uint32_t{code} << 23 | (code == 0 || code == 255 ? 0x00400000 : 0));
}

inline constexpr float kLargestE2m1 = 6;

/// Rounds to nearest, ties to the even code, and saturates.
MOEQ_SHARED inline int f32_to_e2m1(float value) {
    const float v = std::abs(value);
    const int code = (v > 0.25F) + (v >= 0.75F) + (v > 1.25F) + (v >= 1.75F) + (v > 2.5F) + (v >= 3.5F) + (v > 5);
    return code + static_cast<int>(std::bit_cast<uint32_t>(value) >> 31 << 3);
}

MOEQ_SHARED inline float e2m1_to_f32(int code) {
    constexpr uint32_t kDoubled = 0xC8643210;
    return static_cast<float>((kDoubled >> (code % 8 * 4)) & 15) * (code < 8 ? 0.5F : -0.5F);
}

inline float load_f16(const uint8_t* from) { return f16_to_f32(load<uint16_t>(from)); }

inline float load_scale(const uint8_t* from, ScaleType type) {
    switch (type) {
        case ScaleType::f16: return load_f16(from);
        case ScaleType::bf16: return bf16_to_f32(load<uint16_t>(from));
        case ScaleType::e8m0: return e8m0_to_f32(*from);
        case ScaleType::e4m3: return e4m3_to_f32(*from);
        default: return load<float>(from);
    }
}

/// Rounds to nearest, but for E8M0, which rounds down.
inline void store_scale(uint8_t* to, ScaleType type, float scale) {
    switch (type) {
        case ScaleType::f16: return store(to, f32_to_f16(scale));
        case ScaleType::bf16: return store(to, f32_to_bf16(scale));
        case ScaleType::e8m0: return store<uint8_t>(to, std::bit_cast<uint32_t>(scale) >> 23);
        case ScaleType::e4m3: return store(to, f32_to_e4m3(scale));
        default: return store(to, scale);
    }
}

}  // namespace moeq
