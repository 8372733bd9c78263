#pragma once

#include "formats/block.hpp"

namespace moeq::format {

/// E4M3 bytes. Kernels apply side scales to sums, so the weights that they multiply are exact.
struct FP8 : FloatFormat {
    /// The formats below differ only in their scales, and share these kernels.
    using Kernels = FP8;

    static constexpr const char* kName = "f8_e4m3";
    static constexpr int kGgufType = 43, kBlockCols = 16;
    static constexpr bool kExactInBf16 = true;
    /// For `value`. `bf16_pair` needs none.
    static constexpr float kSideFactor = 256;
    static constexpr Field kFields[] = {{2, 8}};

    static float reference(const uint8_t* block, int col) { return e4m3_to_f32(block[col]); }
    static void encode(float value, uint8_t* to) { *to = f32_to_e4m3(value); }

    /// Moved into an f16, a code is its value over 256, subnormals too; the conversion has no slow case.
    MOEQ_INLINE static auto value(const auto& b, int col) {
        const auto pair = b.half(col / 2 * 2);
        const auto half = col % 2 == 0 ? (pair << 8) >> 1 : (pair >> 1) & -0x80;  // s s eeee mmm 0000000
        // Clears the second copy of the sign, unless eeee mmm is all ones: then the carry makes a NaN.
        return b.from_f16(half ^ ((half + 0x80) & 0x4000));
    }
    MOEQ_INLINE static auto bf16_pair(const auto& b, int pair) { return b.e4m3_to_bf16(b.half(2 * pair)); }
};

struct FP8Block : FP8 {
    static constexpr const char* kName = "fp8_block";
    static constexpr int kGgufType = kNotInGguf;
    static constexpr SideScales kSideScales = {128, 128, ScaleType::f32, true};
};

struct FP8Channel : FP8Block {
    static constexpr const char* kName = "fp8_channel";
    static constexpr SideScales kSideScales = {1, kWholeRow, ScaleType::f32};
};

struct MXFP8 : FP8Block {
    static constexpr const char* kName = "mxfp8";
    static constexpr SideScales kSideScales = {1, 32, ScaleType::e8m0};
};

}  // namespace moeq::format
