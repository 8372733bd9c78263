#pragma once

#include "formats/block.hpp"

namespace moeq::format {

struct F32 : FloatFormat {
    static constexpr const char* kName = "f32";
    static constexpr int kGgufType = 0, kBlockCols = 4;
    static constexpr Field kFields[] = {{4, 4}};

    static float reference(const uint8_t* block, int col) { return load<float>(block + 4 * col); }
    static void encode(float value, uint8_t* to) { store(to, value); }

    MOEQ_INLINE static auto value(const auto& b, int col) { return b.as_float(b.word(4 * col)); }
};

struct F16 : FloatFormat {
    static constexpr const char* kName = "f16";
    static constexpr int kGgufType = 1, kBlockCols = 8;
    static constexpr Field kFields[] = {{2, 8}};

    static float reference(const uint8_t* block, int col) { return load_f16(block + 2 * col); }
    static void encode(float value, uint8_t* to) { store_f16(to, value); }

    MOEQ_INLINE static auto value(const auto& b, int col) { return b.f16(2 * col); }
};

/// Columns stay in pairs: a shift or a mask makes either one a float.
struct BF16 : FloatFormat {
    static constexpr const char* kName = "bf16";
    static constexpr int kGgufType = 30, kBlockCols = 8;
    static constexpr bool kExactInBf16 = true;
    static constexpr Field kFields[] = {{4, 4}};

    static float reference(const uint8_t* block, int col) { return bf16_to_f32(load<uint16_t>(block + 2 * col)); }
    static void encode(float value, uint8_t* to) { store(to, f32_to_bf16(value)); }

    MOEQ_INLINE static auto bf16_pair(const auto& b, int pair) { return b.word(4 * pair); }
    MOEQ_INLINE static auto value(const auto& b, int col) {
        const auto pair = bf16_pair(b, col / 2);
        return b.as_float(col % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    }
};

}  // namespace moeq::format
