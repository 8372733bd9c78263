#pragma once

// E2M1 nibbles. Kernels double the values, which makes them integers, and halve the scales.

#include <cmath>

#include "formats/block.hpp"

namespace moeq::format {

struct FP4Quant : IntegerFormat {
    static constexpr int kMaxCode = 28, kZero = 16;
    static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    /// kZero + the doubled value.
    static constexpr uint8_t kCodes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
    static constexpr Encoding kMxEncoding = {.table = kDoubled, .scale_type = ScaleType::e8m0, .level_factor = 2};
    static constexpr Encoding kNvEncoding = {
        .group_cols = 16, .table = kDoubled, .scale_type = ScaleType::e4m3, .level_factor = 2};
};

/// E8M0 exponent e | 32 nibbles, in layers of 16
///
/// As in ggml, e = 255 is no NaN.
struct MXFP4 : FP4Quant {
    static constexpr const char* kName = "mxfp4";
    static constexpr int kGgufType = 39, kBlockCols = 32, kBlockBytes = 17;
    static constexpr Field kFields[] = {{1, 1}, {4, 4}};
    static constexpr Encoding kEncoding = kMxEncoding;

    static float reference(const uint8_t* block, int col) {
        return kDoubled[bit_field(block + 1, layered(col, 16, 4), 4)] * std::ldexp(1.0F, block[0] - 128);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        store_scale(block, ScaleType::e8m0, q.scales[0]);
        for (int col = 0; col < kBlockCols; ++col) set_bit_field(block + 1, layered(col, 16, 4), 4, q.codes[col]);
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) {
        return b.template map<kCodes>(layered_quad(b, 1, 16, 4, 0, quad));
    }
    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int /*group*/) {
        const auto e = b.i8(0) & 255;
        return b.as_float(either(e < 2, (e + 1) << 21, (e - 1) << 23));  // the first two are subnormal
    }
};

/// An E4M3 scale for each 16 columns | 64 nibbles, in layers of 8
///
/// As in ggml, a scale's sign is ignored and 0x7F is zero. The second-level scale is `Weights::expert_scales`.
struct NVFP4 : FP4Quant {
    static constexpr const char* kName = "nvfp4";
    static constexpr int kGgufType = 40, kBlockCols = 64, kBlockBytes = 36, kGroupCols = 16;
    static constexpr Field kFields[] = {{1, 4}, {4, 8}};
    static constexpr Encoding kEncoding = kNvEncoding;

    static float reference(const uint8_t* block, int col) {
        const uint8_t code = block[col / 16];
        const float scale = code == 0xFF ? 480 : (code == 0x7F ? 0 : e4m3_to_f32(code & 0x7F));
        return kDoubled[bit_field(block + 4, layered(col, 8, 4), 4)] * (scale / 2);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        for (int group = 0; group < 4; ++group) store_scale(block + group, ScaleType::e4m3, q.scales[group]);
        for (int col = 0; col < kBlockCols; ++col) set_bit_field(block + 4, layered(col, 8, 4), 4, q.codes[col]);
    }

    MOEQ_INLINE static auto codes(const auto& b, int step, int quad) {
        return b.template map<kCodes>(b.bits(4 + 16 * step + quad / 4 * 8 + quad % 2 * 4, quad / 2 % 2 * 4, 4));
    }
    MOEQ_INLINE static auto scale(const auto& b, int step, int group) {
        const auto code = b.i8(2 * step + group);
        return b.e4m3_magnitude(either(code == 0x7F, 0, code), -1);
    }
};

/// As safetensors hold them: nibbles in column order, and the scales apart.
template <int GroupCols>
struct SideScaledFP4 : FP4Quant {
    static constexpr int kBlockCols = 32, kBlockBytes = 16, kGroupCols = GroupCols, kUnitCols = GroupCols;
    static constexpr float kSideFactor = 0.5F;
    static constexpr Field kFields[] = {{4, 4, 4}};

    static float reference(const uint8_t* block, int col) {
        const int code = bit_field(block, col, 4);
        return code == 8 ? -0.0F : 0.5F * kDoubled[code];
    }
    static void encode(const Quantized& q, uint8_t* block) {
        for (int col = 0; col < kUnitCols; ++col) set_bit_field(block, col, 4, q.codes[col]);
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) {
        return b.template map<kCodes>(dealt_quad(b, 0, 4, quad));
    }
    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int group) { return b.side_scale(group); }
};

struct MXFP4_HF : SideScaledFP4<32> {
    static constexpr const char* kName = "mxfp4_hf";
    static constexpr SideScales kSideScales = {1, 32, ScaleType::e8m0};
    static constexpr Encoding kEncoding = kMxEncoding;
};

struct NVFP4_HF : SideScaledFP4<16> {
    static constexpr const char* kName = "nvfp4_hf";
    static constexpr SideScales kSideScales = {1, 16, ScaleType::e4m3};
    static constexpr Encoding kEncoding = kNvEncoding;
};

}  // namespace moeq::format
