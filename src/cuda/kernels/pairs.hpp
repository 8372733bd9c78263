#pragma once

// Weights as pairs of bf16.
//
// A byte under a zero byte is a bf16 of that many times the least subnormal. So a pair of codes takes three
// instructions: a byte permutation, a multiply-add that centres them exactly, and one that applies the group's scale
// and bias. Those two are rounded to bf16 first, as validation/bf16_pairs.hpp describes.

#include "cuda/kernels/step.hpp"

namespace moeq::cuda {

/// Under 0xBF, these make a 64th of an FP4 value, less 1. So one multiply-add, times a scale and plus that scale, both
/// centres and scales them.
inline constexpr uint8_t kFp4NearMinusOne[16] = {128, 126, 124, 122, 120, 116, 112, 104,
                                                 128, 129, 130, 131, 132, 134, 136, 140};

template <class F>
class PairStep {
    static constexpr bool kIsFp4 = std::is_base_of_v<format::FP4Quant, F>;
    /// What a level is here. For codes, the least subnormal times the largest power of two.
    static constexpr float kUnit = kIsFp4 ? 0x1p-7F : 0x1p-6F;

  public:
    using Source = Step<F, Memory::shared>;
    /// What the source must be made with.
    static constexpr float kSideTimes = kHasIntegerSums<F> && F::kSideFactor != 0 ? 1 / kUnit : 1;

    MOEQ_DEVICE explicit PairStep(const Source& step) : step_(step) {
        const auto scale = [&](int group) { return step.scales[group] * (1 / kUnit / kSideTimes); };
        if constexpr (std::is_same_v<F, format::NVFP4>) {
            // E4M3's bits, moved up, are a bf16 that is 2^120 times too small.
            constexpr uint32_t kTwoTo126 = 0x7E807E80;
            const uint32_t codes = permute_bytes(step.scale_codes(), 0, 0x4140);
            const uint32_t unless_0x7f = permute_bytes((codes ^ 0x007F007F) + 0x7FFF7FFF, 0, 0xBB99);
            factors_[0] = fma_bf16_pairs((codes * 16) & 0x07F007F0 & unless_0x7f, kTwoTo126, kMinusZeros);
        } else if constexpr (kIsFp4) {
            factors_[0] = to_bf16_pair(scale(0), Source::kGroups == 2 ? scale(Source::kGroups - 1) : 0);
        } else if constexpr (kHasIntegerSums<F>) {
            MOEQ_UNROLL
            for (int group = 0; group < Source::kGroups; ++group) {
                const float bias = kHasBias ? fmaf(step.scales[group], centre() / kSideTimes, step.biases[group]) : 0;
                factors_[group] = to_bf16_pair(scale(group), bias);
            }
        }
    }

    MOEQ_DEVICE Pack<uint32_t, 2> weights(int quad) const {
        if constexpr (kIsFp4) {
            const uint32_t scale = half_twice(factors_[0], 4 * quad / Source::kGroupCols);
            return {fma_bf16_pairs(levels(quad, 0), scale, scale), fma_bf16_pairs(levels(quad, 1), scale, scale)};
        } else if constexpr (kHasIntegerSums<F>) {
            const uint32_t factors = factors_[4 * quad / Source::kGroupCols];
            const auto pair = [&](int half) {
                return fma_bf16_pairs(levels(quad, half), half_twice(factors, 0),
                                      kHasBias ? half_twice(factors, 1) : kMinusZeros);
            };
            return {pair(0), pair(1)};
        } else if constexpr (F::kExactInBf16 && F::kSideFactor == 0) {
            return {step_.raw_word(2 * quad), step_.raw_word(2 * quad + 1)};
        } else {
            const Quad exact = step_.exact_weights(quad);
            return {to_bf16_pair(exact[0], exact[1]), to_bf16_pair(exact[2], exact[3])};
        }
    }

  private:
    static constexpr uint32_t kLargestPowers = 0x7F007F00, kMinusZeros = 0x80008000;

    static constexpr bool kHasBias = [] {
        if constexpr (F::kInteger) return F::kZero == format::kHasBias;
        return false;
    }();

    static constexpr float centre() { return kHasBias ? F::kMaxCode / 2.0F : F::kZero; }

    /// Of two of a quad's columns, before their factors.
    MOEQ_DEVICE uint32_t levels(int quad, int half) const {
        constexpr uint32_t kMinusCentre = (std::bit_cast<uint32_t>(-centre() * kUnit) >> 16) * 0x10001;
        const auto centred = [](uint32_t codes, uint32_t powers) {
            return fma_bf16_pairs(codes, powers, kMinusCentre);
        };
        const auto spread = [&](uint32_t bytes) { return permute_bytes(bytes, 0, 0x4140 + half * 0x0202); };
        if constexpr (kIsFp4) {
            return step_.nibbles(quad).template pair<kFp4NearMinusOne, 128>(half, in_register(0xBF));
        } else if constexpr (kMapsNibbles<F>) {
            return centred(step_.nibbles(quad).template pair<F::kCodes, F::kZero>(half, 0), kLargestPowers);
        } else if constexpr (kIsNibbles<F>) {
            // High nibbles are left where they are.
            const auto [word, high] = step_.nibbles(quad);
            return centred(spread(mask_and_set(word, high ? 0xF0F0F0F0 : 0x0F0F0F0F)),
                           high ? kLargestPowers - 0x02000200 : kLargestPowers);
        } else {
            return centred(spread(step_.codes(quad)), kLargestPowers);
        }
    }

    Source step_;
    /// A scale and a bias. For FP4, the first has the scales of all groups.
    uint32_t factors_[Source::kGroups] = {};
};

}  // namespace moeq::cuda
