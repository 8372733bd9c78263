#pragma once

#include "formats/block.hpp"

namespace moeq::format {

/// Nibbles in column order, as compressed-tensors, GPTQ and AWQ have them: weight = (code - 8) * the group's scale.
struct Int4 : IntegerFormat {
    static constexpr const char* kName = "int4";
    static constexpr int kBlockCols = 32, kBlockBytes = 16, kUnitCols = 8, kMaxCode = 15, kZero = 8;
    static constexpr bool kCheapCodes = true;
    static constexpr SideScales kSideScales = {1, 128, ScaleType::f16, true, kZero};
    static constexpr float kSideFactor = 1;
    static constexpr Field kFields[] = {{4, 4, 4}};
    static constexpr Encoding kEncoding = {.levels = {-8, 7}};

    static float reference(const uint8_t* block, int col) {
        return static_cast<float>(bit_field(block, col, 4) - kZero);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        for (int col = 0; col < kUnitCols; ++col) set_bit_field(block, col, 4, q.codes[col] + kZero);
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) { return dealt_quad(b, 0, 4, quad); }
    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int group) { return b.side_scale(group); }
};

/// With `Weights::zero_points` or `Weights::biases` in place of the 8.
struct Int4WithZeros : Int4 {
    static constexpr bool kListed = false;
    static constexpr int kZero = kHasBias;

    MOEQ_INLINE static auto bias(const auto& b, int /*step*/, int group) { return b.side_bias(group); }
};

/// For groups that are not whole steps, as after GPTQ's reordering. Integer sums need a scale that lasts for a step,
/// so only float kernels take it.
struct Int4ByColumn : Int4WithZeros {
    static constexpr int kGroupCols = 1;
};

}  // namespace moeq::format
