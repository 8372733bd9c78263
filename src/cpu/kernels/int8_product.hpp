#pragma once

// Integer weights times int8 activations. For each group of columns:
//
//     sum += scale * (x.scale * dot(codes, x.codes) - zero * x.sum)      if the format has a zero code
//     sum += scale * (x.scale * dot(codes, x.codes)) + bias * x.sum      if it has biases
//
// The dot product is exact, and the order of the float operations is the same for any tile shape.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

using format::kHasBias;

inline constexpr int kStepQuads = kStepCols / 4;

/// A step of any integer format, expanded: a byte for each digit of each code, then f32 scales and biases.
template <int Digits, int Depth, int GroupCols, int Zero>
struct ExpandedCodes {
    static constexpr int kDigits = Digits, kDepth = Depth, kGroupCols = GroupCols, kZero = Zero;
    static constexpr int kGroups = kStepCols / GroupCols;
    static constexpr int kPrefetchLevel = 2;
    static constexpr int kScales = Digits * kStepCols, kBiases = kScales + 4 * kGroups;
    static constexpr int kBlockCols = kStepCols, kBlockBytes = kBiases + (Zero == kHasBias ? 4 * kGroups : 0);

    MOEQ_INLINE static auto digits(const auto& b, int quad, int digit) { return b.word(digit * kStepCols + 4 * quad); }
    MOEQ_INLINE static auto scale(const auto& b, int group) { return b.as_float(b.word(kScales + 4 * group)); }
    MOEQ_INLINE static auto bias(const auto& b, int group) { return b.as_float(b.word(kBiases + 4 * group)); }
};

/// A packed format with the interface of ExpandedCodes. Codes too wide for the ISA become two hexadecimal digits.
template <class Isa, class F>
struct PackedCodes {
    static constexpr int kDigits = F::kMaxCode > Isa::kMaxCode ? 2 : 1;
    static constexpr int kDepth = smaller(Isa::depth(kDigits == 2 ? 15 : F::kMaxCode), F::kGroupCols / 4);
    static constexpr int kGroupCols = F::kGroupCols, kBlockCols = F::kBlockCols, kBlockBytes = F::kBlockBytes;
    static constexpr int kZero = F::kZero;
    static constexpr int kPrefetchLevel = 1;
    using Expanded = ExpandedCodes<kDigits, kDepth, kGroupCols, kZero>;

    MOEQ_INLINE static auto digits(const Lanes<Isa>& b, int quad, int digit) {
        return kDigits == 1 ? F::codes(b, quad) : (F::codes(b, quad) >> (4 * digit)) & 0x0F0F0F0F;
    }
    MOEQ_INLINE static auto scale(const Lanes<Isa>& b, int group) { return F::scale(b, group); }
    MOEQ_INLINE static auto bias(const Lanes<Isa>& b, int group) { return F::bias(b, group); }
};

template <class Isa>
struct Int8Product {
    using F32 = typename Isa::F32;
    using I32 = typename Isa::I32;
    using U32 = typename Isa::U32;

    static constexpr TileShape kTile = Isa::kInt8Tile;
    static constexpr int kVectors = kTile.vectors;

    template <class F>
    static constexpr bool kTakes = F::kInteger;
    template <class F>
    using Packed = PackedCodes<Isa, F>;

    /// Wide codes need a second set of integer sums, which leaves registers for fewer tokens.
    template <class W>
    static constexpr int kTileTokens =
        W::kDigits == 1 && W::kDepth == W::kGroupCols / 4 ? kTile.tokens : larger(kTile.tokens * 2 / 3, 1);
    template <class F>
    static constexpr int kStreamTokens = kTile.stream_tokens;
    template <class F>
    static constexpr bool kAlwaysStreams = Isa::kStreamsCheapCodes && F::kCheapCodes;

    /// The exact products of one group of a block. `x` is the step that holds it.
    template <class W, int Tokens>
    MOEQ_INLINE static void dot_group(const Lanes<Isa> (&b)[kVectors], int group,
                                      const QuantizedBlock* const (&x)[Tokens], I32 (&dots)[Tokens][kVectors]) {
        constexpr int kQuads = W::kGroupCols / 4;
        constexpr int kOperands = W::kDigits * kVectors;
        typename Isa::Partial partials[Tokens][kOperands];
        MOEQ_UNROLL
        for (int q = 0; q < kQuads; ++q) {
            const int quad = group * kQuads + q;
            U32 codes[kOperands];
            MOEQ_UNROLL
            for (int i = 0; i < kOperands; ++i) codes[i] = W::digits(b[i % kVectors], quad, i / kVectors);
            MOEQ_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const U32 four = Isa::splat(load<uint32_t>(x[t]->codes + quad % kStepQuads * 4));
                MOEQ_UNROLL
                for (int i = 0; i < kOperands; ++i) {
                    auto& partial = partials[t][i];
                    partial = q % W::kDepth == 0 ? Isa::dot(codes[i], four) : Isa::dot_add(partial, codes[i], four);
                    if ((q + 1) % W::kDepth != 0 && q + 1 != kQuads) continue;
                    I32& dot = dots[t][i % kVectors];
                    dot = Isa::opaque(dot + Isa::widen(partial, i < kVectors ? 1 : 16));
                }
            }
        }
    }

    template <class W, int Tokens>
    MOEQ_INLINE static void add_group(const Lanes<Isa> (&b)[kVectors], int group,
                                      const QuantizedBlock* const (&x)[Tokens], F32 (&sums)[Tokens][kVectors]) {
        I32 dots[Tokens][kVectors] = {};
        dot_group<W>(b, group, x, dots);
        MOEQ_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            const F32 x_scale = Isa::splat(x[t]->scale);
            const F32 x_sum = Isa::splat(W::kGroupCols == kStepCols ? x[t]->sum : x[t]->half_sums[group % 2]);
            MOEQ_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                const F32 dot = Lanes<Isa>::to_float(dots[t][v]);
                const F32 scale = W::scale(b[v], group);
                F32& sum = sums[t][v];
                if constexpr (W::kZero == kHasBias) {
                    sum = Isa::fma(W::bias(b[v], group), x_sum, Isa::fma(dot * x_scale, scale, sum));
                } else {
                    sum = Isa::fma(Isa::fma(dot, x_scale, x_sum * float{-W::kZero}), scale, sum);
                }
            }
        }
    }

    template <class W>
    static constexpr int kTicksPerBlock = W::kBlockCols / kStepCols;

    /// Sums the chunk's products for the tile's rows. W is PackedCodes or ExpandedCodes.
    template <class W, int Tokens>
    MOEQ_INLINE static void multiply(const Chunk& chunk, int first_row, const void* const* tokens, Prefetcher& ahead,
                                     F32 (&sums)[Tokens][kVectors]) {
        constexpr int kStepGroups = kStepCols / W::kGroupCols;
        const QuantizedBlock* x[Tokens];
        MOEQ_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            x[t] = static_cast<const QuantizedBlock*>(tokens[t]) + chunk.first_col / kStepCols;
        }
        for (int index = 0; index < chunk.blocks; ++index) {
            Lanes<Isa> b[kVectors];
            MOEQ_UNROLL
            for (int v = 0; v < kVectors; ++v) b[v] = {chunk.block<W>(index), first_row + v * Isa::kLanes};
            MOEQ_UNROLL
            for (int group = 0; group < W::kBlockCols / W::kGroupCols; ++group) {
                if (group % kStepGroups == 0) ahead.tick<W::kPrefetchLevel>();
                add_group<W>(b, group, x, sums);
                MOEQ_UNROLL
                for (int t = 0; t < Tokens; ++t) x[t] += (group + 1) % kStepGroups == 0 ? 1 : 0;
            }
        }
    }

    /// Returns the number of expanded blocks.
    template <class W>
    MOEQ_INLINE static int expand(const Chunk& chunk, uint8_t* __restrict out) {
        using E = typename W::Expanded;
        constexpr int kSteps = W::kBlockCols / kStepCols;
        for (int index = 0; index < chunk.blocks; ++index, out += kSteps * E::kBlockBytes * kPanelRows) {
            for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
                const Lanes<Isa> b{chunk.block<W>(index), row};
                MOEQ_UNROLL
                for (int step = 0; step < kSteps; ++step) {
                    uint8_t* to = out + packed_offset(step * E::kBlockBytes, 4, row);
                    MOEQ_UNROLL
                    for (int i = 0; i < kStepQuads * W::kDigits; ++i) {
                        const int quad = i / W::kDigits;
                        const int digit = i % W::kDigits;
                        store(to + (digit * kStepCols + 4 * quad) * kPanelRows,
                              W::digits(b, step * kStepQuads + quad, digit));
                    }
                    MOEQ_UNROLL
                    for (int group = 0; group < E::kGroups; ++group) {
                        store(to + (E::kScales + 4 * group) * kPanelRows, W::scale(b, step * E::kGroups + group));
                        if constexpr (W::kZero == kHasBias) {
                            store(to + (E::kBiases + 4 * group) * kPanelRows, W::bias(b, step * E::kGroups + group));
                        }
                    }
                }
            }
        }
        return chunk.blocks * kSteps;
    }
};

}  // namespace moeq::cpu
