#pragma once

// Blocks of 256 columns, whose groups have small integer scales under an f16 one, d.

#include "formats/block.hpp"

namespace moeq::format {

/// What Q4_K and Q5_K share: weight = d * scale * code - dmin * min, for 8 groups of 32.
///
/// They begin d | dmin | 12 bytes of 6-bit numbers. Bytes 0-3 hold scales 0-3 and bytes 4-7 mins 0-3; their top two
/// bits are the top of scales 4-7 and mins 4-7, whose low nibbles are in bytes 8-11 (scale low, min high).
/// Nibbles come in runs of 32 bytes: an even group low, the next group high.
struct ScaleMinQuant : IntegerFormat {
    static constexpr int kBlockCols = 256, kZero = kHasBias;
    static constexpr int kScale = 0, kMin = 1;

    static float reference_from_code(const uint8_t* block, int col, int code) {
        const int group = col / 32;
        const auto six_bits = [&](int which) {
            const int first = block[4 + 4 * which + group % 4];
            if (group < 4) return static_cast<float>(first & 63);
            return static_cast<float>((first >> 6) * 16 + ((block[12 + group % 4] >> (4 * which)) & 15));
        };
        return load_f16(block) * six_bits(kScale) * static_cast<float>(code) - load_f16(block + 2) * six_bits(kMin);
    }
    static int reference_nibble(const uint8_t* bytes, int col) {
        return (bytes[col / 64 * 32 + col % 32] >> (col / 32 % 2 * 4)) & 15;
    }

    MOEQ_INLINE static auto nibbles(const auto& b, int offset, int quad) {
        return b.bits(offset + quad / 16 * 32 + quad % 8 * 4, quad / 8 % 2 * 4, 4);
    }
    MOEQ_INLINE static auto six_bits(const auto& b, int which, int group) {
        const int first = 4 + 4 * which;
        const auto four = group < 4 ? b.bits(first, 0, 6) : b.bits(first, 6, 2, 4) | b.bits(12, 4 * which, 4);
        return b.to_float(b.byte_of(four, group % 4));
    }
    MOEQ_INLINE static auto scale(const auto& b, int group) { return b.f16(0) * six_bits(b, kScale, group); }
    MOEQ_INLINE static auto bias(const auto& b, int group) { return -(b.f16(2) * six_bits(b, kMin, group)); }
};

/// d | dmin | scales and mins | 256 nibbles
struct Q4_K : ScaleMinQuant {
    static constexpr const char* kName = "q4_k";
    static constexpr int kGgufType = 12, kBlockBytes = 144, kMaxCode = 15;
    static constexpr Field kFields[] = {{2, 2}, {4, 3}, {4, 32}};

    static float reference(const uint8_t* block, int col) {
        return reference_from_code(block, col, reference_nibble(block + 16, col));
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) { return nibbles(b, 16, quad); }
};

/// d | dmin | scales and mins | 32 bytes whose bit g is the fifth bit of group g | 256 nibbles
struct Q5_K : ScaleMinQuant {
    static constexpr const char* kName = "q5_k";
    static constexpr int kGgufType = 13, kBlockBytes = 176, kMaxCode = 31;
    static constexpr Field kFields[] = {{2, 2}, {4, 3}, {4, 8}, {4, 32}};

    static float reference(const uint8_t* block, int col) {
        const int fifth = (block[16 + col % 32] >> (col / 32)) & 1;
        return reference_from_code(block, col, reference_nibble(block + 48, col) + 16 * fifth);
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) {
        return nibbles(b, 48, quad) | b.bits(16 + quad % 8 * 4, quad / 8, 1, 4);
    }
};

/// 256 low nibbles | 256 high bit pairs | 16 signed scales | d
///
/// Each half of the block has 64 bytes of nibbles (its first 64 columns low) and 32 bytes of pairs (pair p of byte j
/// belongs to its column 32 p + j).
struct Q6_K : IntegerFormat {
    static constexpr const char* kName = "q6_k";
    static constexpr int kGgufType = 14, kBlockCols = 256, kBlockBytes = 210;
    static constexpr int kGroupCols = 16, kMaxCode = 63, kZero = 32;
    static constexpr Field kFields[] = {{4, 32}, {4, 16}, {1, 16}, {2, 1}};

    static float reference(const uint8_t* block, int col) {
        const int low = (block[col / 128 * 64 + col % 64] >> (col % 128 / 64 * 4)) & 15;
        const int high = (block[128 + col / 128 * 32 + col % 32] >> (col % 128 / 32 * 2)) & 3;
        const auto group_scale = static_cast<float>(static_cast<int8_t>(block[192 + col / 16]));
        return load_f16(block + 208) * group_scale * static_cast<float>(low + 16 * high - kZero);
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) {
        const int half = quad / 32;
        return b.bits(64 * half + quad % 16 * 4, quad % 32 / 16 * 4, 4) |
               b.bits(128 + 32 * half + quad % 8 * 4, quad % 32 / 8 * 2, 2, 4);
    }
    MOEQ_INLINE static auto scale(const auto& b, int group) { return b.f16(208) * b.to_float(b.i8(192 + group)); }
};

}  // namespace moeq::format
