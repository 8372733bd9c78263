#pragma once

#include <cmath>

#include "formats/block.hpp"

namespace moeq::format {

/// E8M0 exponent e | 32 E2M1 nibbles
///
/// As in ggml, values are doubled to make them integers and the scale is halved, to 2^(e - 128); e = 255 is no NaN.
struct MXFP4 : IntegerFormat {
    static constexpr const char* kName = "mxfp4";
    static constexpr int kGgufType = 39, kBlockCols = 32, kBlockBytes = 17, kMaxCode = 28, kZero = 16;
    static constexpr Field kFields[] = {{1, 1}, {4, 4}};
    /// kZero + the doubled value.
    static constexpr uint8_t kCodes[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};

    static float reference(const uint8_t* block, int col) {
        constexpr float kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
        return kDoubled[split_nibble(block + 1, col)] * std::ldexp(1.0F, block[0] - 128);
    }

    MOEQ_INLINE static auto codes(const auto& b, int quad) { return b.map(kCodes, split_nibbles(b, 1, quad)); }
    MOEQ_INLINE static auto scale(const auto& b, int /*group*/) {
        const auto e = b.i8(0) & 255;
        return b.as_float(e < 2 ? (e + 1) << 21 : (e - 1) << 23);  // the first two are subnormal
    }
};

}  // namespace moeq::format
