#pragma once

// Weights as pairs of bf16.
//
// A byte under a zero byte is a bf16 of that many times the least subnormal. So a pair of codes takes three
// instructions: a byte permutation, a multiply-add that centres them exactly, and one that applies the group's scale
// and bias. Those two are rounded to bf16 first, as validation/bf16_pairs.hpp describes.

#include "cuda/kernels/step.hpp"
#include "formats/fp4.hpp"

namespace moeq::cuda {

/// Under 0x43, these make 256 plus four times an FP4 value. A scale times 256 is exact, so one multiply-add both
/// centres and scales them.
inline constexpr uint8_t kFp4Near256[16] = {128, 129, 130, 131, 132, 134, 136, 140,
                                            128, 126, 124, 122, 120, 116, 112, 104};

template <class F>
class PairStep {
  public:
    using Source = Step<F, Memory::shared>;

    MOEQ_DEVICE explicit PairStep(const Source& step) : step_(step) {
        if constexpr (kHasIntegerSums<F>) {
            MOEQ_UNROLL
            for (int group = 0; group < Source::kGroups; ++group) {
                const float scale = step.scales[group];
                const float bias = kHasBias ? fmaf(scale, centre(), step.biases[group]) : 0;
                factors_[group] = kIsFp4 ? fma_bf16_pairs(to_bf16_pair(scale, scale), kHalfAndMinus128, kMinusZeros)
                                         : to_bf16_pair(scale / kUnit, bias);
            }
        }
    }

    MOEQ_DEVICE Pack<uint32_t, 2> weights(int quad) const {
        if constexpr (kHasIntegerSums<F>) {
            const uint32_t factors = factors_[4 * quad / Source::kGroupCols];
            const auto pair = [&](int half) {
                return fma_bf16_pairs(levels(quad, half), half_twice(factors, 0),
                                      kHasBias || kIsFp4 ? half_twice(factors, 1) : kMinusZeros);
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
    static constexpr bool kIsFp4 = std::is_base_of_v<format::FP4Quant, F>;
    static constexpr uint32_t kLargestPowers = 0x7F007F00, kMinusZeros = 0x80008000, kHalfAndMinus128 = 0xC3003F00;
    /// The least subnormal times the largest power of two.
    static constexpr float kUnit = 0x1p-6F;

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
            return step_.nibbles(quad).template pair<kFp4Near256, 128>(half, in_register(0x43));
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
    /// A scale and a bias.
    uint32_t factors_[Source::kGroups] = {};
};

}  // namespace moeq::cuda
