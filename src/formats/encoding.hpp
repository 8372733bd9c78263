#pragma once

// What `quantize` needs from an integer format. It searches for the numbers, and the format's
// `encode(const Quantized&, uint8_t* block)` puts them into a block of zeros.

#include <cstdint>
#include <span>

#include "formats/scalars.hpp"

namespace moeq::format {

struct Range {
    int lowest = 0;
    int highest = 0;
};

/// For each group of columns, weight = scale * level, or scale * level + bias if the format has biases.
struct Encoding {
    int group_cols = 32;
    /// Evenly spaced levels, or in their place the level of each code.
    Range levels = {};
    std::span<const int8_t> table = {};
    /// If set, a group's scale is d * one of these, and its bias is -dmin * one of these.
    Range sub_scales = {};
    ScaleType scale_type = ScaleType::f16;
    /// Levels are this many times the values that scales multiply.
    int level_factor = 1;
};

/// One block.
struct Quantized {
    float d;
    float dmin;
    /// For each group: exact in the scale's type, or integers if the format has sub-scales (with -bias for bias).
    float scales[16];
    float biases[16];
    /// For each column: the level, or its index in the table.
    int codes[256];
};

/// The inverse of `bit_field`, for bytes that start as zeros.
inline void set_bit_field(uint8_t* bytes, int index, int bits, int value) {
    bytes[index * bits / 8] |= (value & ((1 << bits) - 1)) << (index * bits % 8);
}

inline void store_f16(uint8_t* to, float value) { store(to, f32_to_f16(value)); }

}  // namespace moeq::format
