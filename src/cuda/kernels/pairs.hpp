#pragma once

// Weights as pairs of bf16.
//
// A byte under a zero byte is a bf16 of that many times the least subnormal. So a pair of codes takes three
// instructions: a byte permutation, a multiply-add that centres them exactly, and one that applies the group's scale
// and bias. Those two are rounded to bf16 first, as validation/bf16_pairs.hpp describes.

#include "cuda/kernels/step.hpp"
#include "formats/fp4.hpp"
#include "formats/k_quants.hpp"

namespace moeq::cuda {

template <class F>
class PairStep {
  public:
    using Source = Step<F, Memory::shared>;

    MOEQ_DEVICE explicit PairStep(const Source& step) : step_(step) {
        if constexpr (kHasIntegerSums<F>) {
            MOEQ_UNROLL
            for (int group = 0; group < Source::kGroups; ++group) {
                const float scale = step.scales[group];
                factors_[group] = to_bf16_pair(scale / kUnit, kHasBias ? fmaf(scale, centre(), step.biases[group]) : 0);
            }
        }
    }

    MOEQ_DEVICE Pack<uint32_t, 2> weights(int quad) const {
        if constexpr (kHasIntegerSums<F>) {
            const int group = 4 * quad / Source::kGroupCols;
            constexpr uint32_t kMinusCentre = (std::bit_cast<uint32_t>(-centre() * kUnit) >> 16) * 0x10001;
            const auto pair = [&](int half) {
                const uint32_t levels = fma_bf16_pairs(codes(quad, half), powers(), kMinusCentre);
                return fma_bf16_pairs(levels, half_twice(factors_[group], 0),
                                      kHasBias ? half_twice(factors_[group], 1) : kMinusZeros);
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
    static constexpr bool kIsFp4 = std::is_base_of_v<format::FP4Quant, F>, kIsQ4K = std::is_same_v<F, format::Q4_K>;
    static constexpr uint32_t kLargestPowers = 0x7F007F00, kMinusZeros = 0x80008000;
    /// The least subnormal times the largest power of two.
    static constexpr float kUnit = 0x1p-6F;

    static constexpr bool kHasBias = [] {
        if constexpr (F::kInteger) return F::kZero == format::kHasBias;
        return false;
    }();

    static constexpr float centre() { return kIsFp4 ? 0 : (kHasBias ? F::kMaxCode / 2.0F : F::kZero); }

    /// A whole step of Q4_K is in high nibbles or in low ones, and the high ones are left where they are.
    MOEQ_DEVICE uint32_t powers() const {
        if constexpr (kIsQ4K) return step_.nibbles(0).high ? kLargestPowers - 0x02000200 : kLargestPowers;
        return kLargestPowers;
    }

    /// Of two of a quad's columns, as subnormals. Those of FP4 are its doubled values, which have a sign.
    MOEQ_DEVICE uint32_t codes(int quad, int half) const {
        if constexpr (kIsFp4) {
            const Nibbles nibbles = step_.nibbles(quad);
            const uint32_t magnitudes = nibbles.among_eight(0x03020100, 0x0C080604, half);
            const uint32_t signs = (nibbles.high ? nibbles.word : nibbles.word << 4) & 0x80808080;
            return permute_bytes(magnitudes, signs, (nibbles.high ? 0x5341 : 0x5240) + half * 0x2020);
        } else if constexpr (kMapsNibbles<F>) {
            const Nibbles nibbles = step_.nibbles(quad);
            return permute_bytes(nibbles.template entries<F::kCodes>(half), 0, nibbles.high ? 0x4341 : 0x4240);
        } else if constexpr (kIsQ4K) {
            const Nibbles nibbles = step_.nibbles(quad);
            return permute_bytes(mask_and_set(nibbles.word, nibbles.high ? 0xF0F0F0F0 : 0x0F0F0F0F), 0,
                                 0x4140 + half * 0x0202);
        } else {
            return permute_bytes(step_.codes(quad), 0, 0x4140 + half * 0x0202);
        }
    }

    Source step_;
    /// A scale and a bias.
    uint32_t factors_[Source::kGroups] = {};
};

}  // namespace moeq::cuda
