#pragma once

#include "formats/block.hpp"

namespace moeq::format {

/// E4M3 bytes, times a scale for each block of rows and columns that is stored apart.
struct FP8Block : FloatFormat {
    static constexpr const char* kName = "fp8_block";
    static constexpr int kGgufType = kNotInGguf, kBlockCols = 16;
    static constexpr bool kBlockScales = true;
    static constexpr Field kFields[] = {{2, 8}};

    static float reference(const uint8_t* block, int col) { return e4m3_to_f32(block[col]); }

    /// Moved into an f16, a code is its value over 256, subnormals too; the conversion has no slow case.
    MOEQ_INLINE static auto value(const auto& b, int col) {
        const auto pair = b.half(col / 2 * 2);
        const auto half = col % 2 == 0 ? (pair << 8) >> 1 : (pair >> 1) & -0x80;  // s s eeee mmm 0000000
        // Clears the second copy of the sign, unless eeee mmm is all ones: then the carry makes a NaN.
        return b.from_f16(half ^ ((half + 0x80) & 0x4000)) * (256 * b.block_scale);
    }
};

}  // namespace moeq::format
