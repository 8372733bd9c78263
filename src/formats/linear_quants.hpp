#pragma once

// Blocks of 32 evenly spaced codes under one f16 scale, d.

#include "formats/block.hpp"

namespace moeq::format {

struct LinearQuant : IntegerFormat {
    static constexpr int kBlockCols = 32;

    MOEQ_INLINE static auto scale(const auto& b, int /*group*/) { return b.f16(0); }
};

/// d | 32 signed bytes
struct Q8_0 : LinearQuant {
    static constexpr const char* kName = "q8_0";
    static constexpr int kGgufType = 8, kBlockBytes = 34, kMaxCode = 255, kZero = 128;
    static constexpr bool kCheapCodes = true;
    static constexpr Field kFields[] = {{2, 1}, {4, 8}};

    static float reference(const uint8_t* block, int col) {
        return load_f16(block) * static_cast<float>(static_cast<int8_t>(block[2 + col]));
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) { return b.word(2 + 4 * quad) ^ 0x80808080; }
};

/// d | 32 nibbles
struct Q4_0 : LinearQuant {
    static constexpr const char* kName = "q4_0";
    static constexpr int kGgufType = 2, kBlockBytes = 18, kMaxCode = 15, kZero = 8;
    static constexpr bool kCheapCodes = true;
    static constexpr Field kFields[] = {{2, 1}, {4, 4}};

    static float reference(const uint8_t* block, int col) {
        return load_f16(block) * static_cast<float>(split_nibble(block + 2, col) - kZero);
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) { return split_nibbles(b, 2, quad); }
};

/// d | 32 fifth bits, in column order | 32 nibbles
struct Q5_0 : LinearQuant {
    static constexpr const char* kName = "q5_0";
    static constexpr int kGgufType = 6, kBlockBytes = 22, kMaxCode = 31, kZero = 16;
    static constexpr Field kFields[] = {{2, 1}, {4, 1}, {4, 4}};

    static float reference(const uint8_t* block, int col) {
        const int fifth = (block[2 + col / 8] >> (col % 8)) & 1;
        return load_f16(block) * static_cast<float>(split_nibble(block + 6, col) + 16 * fifth - kZero);
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) {
        return split_nibbles(b, 6, quad) | b.spread(b.word(2) >> (4 * quad), 4);
    }
};

}  // namespace moeq::format
