#pragma once

// Evenly spaced codes under one scale for the block, d.

#include "formats/block.hpp"

namespace moeq::format {

/// Starts with d, an f16.
struct LinearQuant : IntegerFormat {
    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int /*group*/) { return b.f16(0); }
};

/// Signed bytes, from byte `First` on.
template <int First>
struct ByteQuant : LinearQuant {
    static constexpr int kMaxCode = 255, kZero = 128;
    static constexpr bool kCheapCodes = true;
    /// Without -128, which ggml's own kernels cannot negate.
    static constexpr Range kLevels = {-127, 127};

    static float level(const uint8_t* block, int col) { return static_cast<int8_t>(block[First + col]); }
    /// Returns the sum of the levels.
    static int encode_levels(const Quantized& q, int first, int count, uint8_t* block) {
        int sum = 0;
        for (int col = first; col < first + count; ++col) {
            block[First + col] = q.codes[col];
            sum += q.codes[col];
        }
        return sum;
    }

    MOEQ_INLINE static auto codes(const auto& b, int step, int quad) {
        return b.word(First + 32 * step + 4 * quad) ^ 0x80808080;
    }
};

/// d | 32 signed bytes
struct Q8_0 : ByteQuant<2> {
    static constexpr const char* kName = "q8_0";
    static constexpr int kGgufType = 8, kBlockCols = 32, kBlockBytes = 34;
    static constexpr Field kFields[] = {{2, 1}, {4, 8}};
    static constexpr Encoding kEncoding = {.levels = kLevels};

    static float reference(const uint8_t* block, int col) { return load_f16(block) * level(block, col); }
    static void encode(const Quantized& q, uint8_t* block) {
        store_f16(block, q.scales[0]);
        encode_levels(q, 0, kBlockCols, block);
    }
};

/// d | the f16 sum of the weights | 32 signed bytes
struct Q8_1 : ByteQuant<4> {
    static constexpr const char* kName = "q8_1";
    static constexpr int kGgufType = 9, kBlockCols = 32, kBlockBytes = 36;
    static constexpr Field kFields[] = {{2, 2}, {4, 8}};
    static constexpr Encoding kEncoding = {.levels = kLevels};

    static float reference(const uint8_t* block, int col) { return load_f16(block) * level(block, col); }
    static void encode(const Quantized& q, uint8_t* block) {
        store_f16(block, q.scales[0]);
        store_f16(block + 2, q.scales[0] * static_cast<float>(encode_levels(q, 0, kBlockCols, block)));
    }
};

/// d, an f32 | 256 signed bytes | the int16 sum of each 16 of them
struct Q8_K : ByteQuant<4> {
    static constexpr const char* kName = "q8_k";
    static constexpr int kGgufType = 15, kBlockCols = 256, kBlockBytes = 292;
    static constexpr Field kFields[] = {{4, 1}, {4, 64}, {4, 8}};
    static constexpr Encoding kEncoding = {.group_cols = 256, .levels = kLevels, .scale_type = ScaleType::f32};

    static float reference(const uint8_t* block, int col) { return load<float>(block) * level(block, col); }
    static void encode(const Quantized& q, uint8_t* block) {
        store(block, q.scales[0]);
        for (int i = 0; i < 16; ++i) store<int16_t>(block + 260 + 2 * i, encode_levels(q, 16 * i, 16, block));
    }

    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int /*group*/) { return b.as_float(b.word(0)); }
};

/// d | if `Biased`, an f16 bias | for 5 bits, 32 fifth bits in column order | 32 nibbles, in layers of 16
template <int Bits, bool Biased>
struct NibbleQuant : LinearQuant {
    static constexpr int kFifths = Biased ? 4 : 2, kNibbles = kFifths + 4 * (Bits - 4);
    static constexpr int kBlockCols = 32, kBlockBytes = kNibbles + 16, kMaxCode = (1 << Bits) - 1;
    static constexpr int kMiddle = Biased ? 0 : 1 << (Bits - 1), kZero = Biased ? kHasBias : kMiddle;
    static constexpr bool kCheapCodes = Bits == 4;
    static constexpr Field kFields[] = {{2, kFifths / 2}, {4, Bits - 4, 1}, {4, 4}};
    static constexpr Encoding kEncoding = {.levels = {-kMiddle, kMaxCode - kMiddle}};

    static float reference(const uint8_t* block, int col) {
        const int fifth = Bits == 5 ? bit_field(block + kFifths, col, 1) : 0;
        const int level = bit_field(block + kNibbles, layered(col, 16, 4), 4) + 16 * fifth - kMiddle;
        const float product = load_f16(block) * static_cast<float>(level);
        return Biased ? product + load_f16(block + 2) : product;
    }
    static void encode(const Quantized& q, uint8_t* block) {
        store_f16(block, q.scales[0]);
        if (Biased) store_f16(block + 2, q.biases[0]);
        for (int col = 0; col < kBlockCols; ++col) {
            set_bit_field(block + kNibbles, layered(col, 16, 4), 4, q.codes[col] + kMiddle);
            if (Bits == 5) set_bit_field(block + kFifths, col, 1, (q.codes[col] + kMiddle) >> 4);
        }
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) {
        auto nibbles = layered_quad(b, kNibbles, 16, 4, 0, quad);
        if constexpr (Bits == 5) {
            return nibbles | dealt_quad(b, kFifths, 1, quad, 4);
        } else {
            return nibbles;
        }
    }
    MOEQ_INLINE static auto bias(const auto& b, int /*step*/, int /*group*/) { return b.f16(2); }
};

struct Q4_0 : NibbleQuant<4, false> {
    static constexpr const char* kName = "q4_0";
    static constexpr int kGgufType = 2;
};

struct Q4_1 : NibbleQuant<4, true> {
    static constexpr const char* kName = "q4_1";
    static constexpr int kGgufType = 3;
};

struct Q5_0 : NibbleQuant<5, false> {
    static constexpr const char* kName = "q5_0";
    static constexpr int kGgufType = 6;
};

struct Q5_1 : NibbleQuant<5, true> {
    static constexpr const char* kName = "q5_1";
    static constexpr int kGgufType = 7;
};

/// d | 64 bit pairs, in column order
struct Q2_0 : LinearQuant {
    static constexpr const char* kName = "q2_0";
    static constexpr int kGgufType = 42, kBlockCols = 64, kBlockBytes = 18, kMaxCode = 3, kZero = 1;
    static constexpr bool kCheapCodes = true;
    static constexpr Field kFields[] = {{2, 1}, {4, 4, 2}};
    static constexpr Encoding kEncoding = {.group_cols = 64, .levels = {-1, 2}};

    static float reference(const uint8_t* block, int col) {
        return static_cast<float>(bit_field(block + 2, col, 2) - kZero) * load_f16(block);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        store_f16(block, q.scales[0]);
        for (int col = 0; col < kBlockCols; ++col) set_bit_field(block + 2, col, 2, q.codes[col] + kZero);
    }

    MOEQ_INLINE static auto codes(const auto& b, int step, int quad) { return dealt_quad(b, 2 + 8 * step, 2, quad); }
};

/// d | 128 bits, in column order: set for d, and clear for -d
struct Q1_0 : LinearQuant {
    static constexpr const char* kName = "q1_0";
    static constexpr int kGgufType = 41, kBlockCols = 128, kBlockBytes = 18, kMaxCode = 2, kZero = 1;
    static constexpr bool kCheapCodes = true;
    static constexpr Field kFields[] = {{2, 1}, {4, 4, 1}};
    static constexpr int8_t kLevels[] = {-1, 1};
    static constexpr Encoding kEncoding = {.group_cols = 128, .table = kLevels};

    static float reference(const uint8_t* block, int col) {
        return bit_field(block + 2, col, 1) != 0 ? load_f16(block) : -load_f16(block);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        store_f16(block, q.scales[0]);
        for (int col = 0; col < kBlockCols; ++col) set_bit_field(block + 2, col, 1, q.codes[col]);
    }

    MOEQ_INLINE static auto codes(const auto& b, int step, int quad) { return dealt_quad(b, 2 + 4 * step, 1, quad, 1); }
};

}  // namespace moeq::format
