#pragma once

#include <bit>

#include "formats/block.hpp"
#include "formats/codebooks.hpp"

namespace moeq::format {

/// d | for each group of 32: a word of 4 codebook indices, then a word of 4 x 7 sign bits and a 4-bit scale s
///
/// An index gives 8 magnitudes, and the eighth sign makes the count of negatives even.
/// weight = d * (2 s + 1) / 8 * sign * magnitude
struct IQ2_XXS : IntegerFormat {
    static constexpr const char* kName = "iq2_xxs";
    static constexpr int kGgufType = 16, kBlockCols = 256, kBlockBytes = 66, kMaxCode = 107, kZero = 64;
    static constexpr Field kFields[] = {{2, 1}, {4, 16}};
    /// By a nibble of kIq2XxsCodebook, with bit 3 set for a negative weight: kZero + the value.
    static constexpr uint8_t kCodes[16] = {72, 89, 107, 0, 0, 0, 0, 0, 56, 39, 21, 0, 0, 0, 0, 0};

    static float reference(const uint8_t* block, int col) {
        constexpr float kMagnitudes[] = {8, 25, 43};
        const uint8_t* group = block + 2 + col / 32 * 8;
        const int entry = col % 32 / 8;
        const auto signs_and_scale = load<uint32_t>(group + 4);
        const uint32_t seven = (signs_and_scale >> (7 * entry)) & 127;
        const uint32_t signs = seven | (std::popcount(seven) & 1) << 7;
        const float magnitude = kMagnitudes[(kIq2XxsCodebook[group[entry]] >> (col % 4 * 8 + col % 8 / 4 * 4)) & 3];
        const float scale = load_f16(block) * (0.5F + static_cast<float>(signs_and_scale >> 28)) * 0.25F;
        return scale * (((signs >> (col % 8)) & 1) != 0 ? -magnitude : magnitude);
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) {
        const int group = 2 + quad / 8 * 8;
        const int entry = quad % 8 / 2;
        const auto magnitudes = b.lookup_byte(kIq2XxsCodebook, group, entry);
        const auto signs = b.word(group + 4) >> (7 * entry);
        const auto nibbles = magnitudes ^ b.lookup(kLowSignNibbles, signs) ^ b.lookup(kHighSignNibbles, signs >> 4);
        return b.map(kCodes, (nibbles >> (quad % 2 * 4)) & 0x0F0F0F0F);
    }
    MOEQ_INLINE static auto scale(const auto& b, int group) {
        return b.f16(0) * 0.125F * b.to_float((b.word(6 + 8 * group) >> 27) | 1);
    }
};

}  // namespace moeq::format
