#pragma once

#include "formats/block.hpp"

namespace moeq::format {

/// A byte for each column, under side scales.
struct ScaledBytes : IntegerFormat {
    static constexpr int kBlockCols = 32, kBlockBytes = 32, kUnitCols = 4, kMaxCode = 255;
    static constexpr bool kCheapCodes = true;
    static constexpr float kSideFactor = 1;
    static constexpr Field kFields[] = {{4, 8}};

    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int group) { return b.side_scale(group); }
};

/// Signed, as in W8A8 releases.
struct Int8 : ScaledBytes {
    static constexpr const char* kName = "int8";
    static constexpr int kZero = 128;
    static constexpr SideScales kSideScales = {1, kWholeRow, ScaleType::f32, true};
    static constexpr Encoding kEncoding = {.levels = {-128, 127}, .scale_type = kSideScales.type};

    static float reference(const uint8_t* block, int col) { return static_cast<int8_t>(block[col]); }
    static void encode(const Quantized& q, uint8_t* block) {
        for (int col = 0; col < kUnitCols; ++col) block[col] = q.codes[col];
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) { return b.word(4 * quad) ^ 0x80808080; }
};

/// As compressed-tensors, GPTQ and MLX pack them in words. One kernel serves a zero point of 128, others, and biases.
struct UInt8 : ScaledBytes {
    static constexpr const char* kName = "uint8";
    static constexpr int kZero = kHasBias;
    static constexpr SideScales kSideScales = {1, 128, ScaleType::f16, true, 128};
    static constexpr Encoding kEncoding = {.levels = {-128, 127}};

    static float reference(const uint8_t* block, int col) {
        return static_cast<float>(block[col] - kSideScales.usual_zero);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        for (int col = 0; col < kUnitCols; ++col) block[col] = q.codes[col] + kSideScales.usual_zero;
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) { return b.word(4 * quad); }
    MOEQ_INLINE static auto bias(const auto& b, int /*step*/, int group) { return b.side_bias(group); }
};

}  // namespace moeq::format
