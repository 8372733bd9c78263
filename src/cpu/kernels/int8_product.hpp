#pragma once

// Integer weights times int8 activations. For each group of columns:
//
//     sum += scale * (x.scale * dot(codes, x.codes) - zero * x.sum)      if the format has a zero code
//     sum += scale * (x.scale * dot(codes, x.codes)) + bias * x.sum      if it has biases
//     sum += scale * (x.scale * dot(codes - zero, x.codes))              in place of the first, if codes may be signed
//
// The dot product is exact, and the order of the float operations is the same for any tile shape.

#include <type_traits>

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

using format::kHasBias;

inline constexpr int kStepQuads = kStepCols / 4;

/// A step of any integer format, expanded: a byte for each digit of each code, then f32 scales and biases.
template <int Digits, int Depth, int GroupCols, int Zero, bool Wraps = false>
struct ExpandedCodes {
    static constexpr int kDigits = Digits, kDepth = Depth, kGroupCols = GroupCols, kZero = Zero;
    static constexpr int kGroups = kStepCols / GroupCols;
    static constexpr int kPrefetchLevel = 2, kSideGroups = 0;
    static constexpr bool kUnrolled = true, kWraps = Wraps;
    static constexpr int kScales = Digits * kStepCols, kBiases = kScales + 4 * kGroups;
    static constexpr int kBlockCols = kStepCols, kBlockBytes = kBiases + (Zero == kHasBias ? 4 * kGroups : 0);

    MOEQ_INLINE static constexpr int depth(int /*digit*/) { return kDepth; }
    MOEQ_INLINE static constexpr int factor(int digit) { return digit == 0 ? 1 : 16; }
    MOEQ_INLINE static void begin_step(auto& /*b*/, int /*step*/) {}
    MOEQ_INLINE static auto digits(const auto& b, int /*step*/, int quad, int digit) {
        return b.word(digit * kStepCols + 4 * quad);
    }
    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int group) {
        return b.as_float(b.word(kScales + 4 * group));
    }
    MOEQ_INLINE static auto bias(const auto& b, int /*step*/, int group) {
        return b.as_float(b.word(kBiases + 4 * group));
    }
};

/// A packed format with the interface of ExpandedCodes. Codes too wide for the ISA become two hexadecimal digits.
///
/// Where codes may be signed, expanding takes the zero code from each. Streaming takes it from their dot product, which
/// costs less for few tokens and is as exact.
template <class Isa, class F, bool Expanding = false>
struct PackedCodes {
    static constexpr int kDigits = F::kMaxCode > Isa::kMaxCode ? 2 : 1;
    static constexpr int kQuads = F::kGroupCols / 4;
    /// Whether a group's products fit a partial sum only once the zero code is taken from them. It then starts with
    /// that correction, and may wrap around in between.
    static constexpr bool kWraps =
        Isa::kWrapsPartials && F::kZero > 0 &&
        Isa::depth(F::kMaxCode) < kQuads&& Isa::depth(larger(F::kZero, F::kMaxCode - F::kZero)) >= kQuads;
    static constexpr int kDepth = kWraps ? kQuads : smaller(Isa::depth(kDigits == 2 ? 15 : F::kMaxCode), kQuads);
    static constexpr int kGroupCols = F::kGroupCols, kBlockCols = F::kBlockCols, kBlockBytes = F::kBlockBytes;
    static constexpr int kOffset = [] {
        if (!Isa::kSignedCodes) return 0;
        if (F::kZero == kHasBias) return F::kMaxCode > INT8_MAX ? 128 : 0;
        return Expanding || F::kMaxCode > INT8_MAX ? F::kZero : 0;
    }();
    static constexpr int kZero = F::kZero == kHasBias ? kHasBias : F::kZero - kOffset;
    static_assert(!Isa::kSignedCodes || (kOffset <= 128 && F::kMaxCode - kOffset <= INT8_MAX));
    static constexpr int kPrefetchLevel = 1, kSideGroups = cpu::kSideGroups<F>;
    static constexpr bool kUnrolled = Isa::kUnrollsSteps && !F::kCodebook && !F::kWidened;
    using Expanded = ExpandedCodes<kDigits, kDepth, kGroupCols, kZero, kWraps>;

    /// Streaming may use a format's own two digits, or for signed bytes, none: see `dot_signed`.
    static constexpr bool kOwnDigits = kDigits == 2 && !Expanding && requires { F::kSlope; };
    static constexpr bool kSignedBytes = kDigits == 2 && !Expanding && F::kCheapCodes && Isa::kWrapsPartials;

    /// The vectors of rows in a tile. A decoder that is long, or needs many registers, gains nothing from more.
    MOEQ_INLINE static constexpr int vectors(int tokens) {
        const bool heavy = F::kCodebook || F::kSplitCodes || kOwnDigits;
        return tokens == 1 && !heavy ? Isa::kInt8Tile.lone_token_vectors : Isa::kInt8Tile.vectors;
    }
    /// How many products of a digit can be added before they are widened, and what they are then multiplied by.
    MOEQ_INLINE static constexpr int depth(int digit) {
        if constexpr (kOwnDigits) return digit == 0 ? Isa::depth(F::kMaxRest) : kDepth;
        return kDepth;
    }
    MOEQ_INLINE static constexpr int factor(int digit) {
        if constexpr (kOwnDigits) return digit == 0 ? 1 : F::kSlope;
        return Expanded::factor(digit);
    }
    MOEQ_INLINE static void begin_step(Lanes<Isa>& b, int step) {
        if constexpr (F::kCodebook) F::look_up(b, step);
    }
    MOEQ_INLINE static auto codes(const Lanes<Isa>& b, int step, int quad) {
        const typename Isa::U32 stored = F::codes(b, step, quad);
        if constexpr (kOffset == 128) return stored ^ 0x80808080;  // which undoes the decoder's, if it has one
        return as<typename Isa::U32>(as<typename Isa::Bytes>(stored) - uint8_t{kOffset});
    }
    MOEQ_INLINE static auto digits(const Lanes<Isa>& b, int step, int quad, int digit) {
        if constexpr (kOwnDigits) return F::digits(b, step, quad, digit);
        return kDigits == 1 ? codes(b, step, quad) : (codes(b, step, quad) >> (4 * digit)) & 0x0F0F0F0F;
    }
    MOEQ_INLINE static auto scale(const Lanes<Isa>& b, int step, int group) { return F::scale(b, step, group); }
    MOEQ_INLINE static auto bias(const Lanes<Isa>& b, int step, int group) {
        if constexpr (kOffset != 0)
            return Isa::fma(scale(b, step, group), Isa::splat(float{kOffset}), F::bias(b, step, group));
        return F::bias(b, step, group);
    }
};

template <class W, bool Unrolled = W::kUnrolled>
MOEQ_INLINE void for_each_step(auto visit) {
    if constexpr (Unrolled) {  // NOLINT(bugprone-branch-clone): the pragmas differ
        MOEQ_UNROLL
        for (int step = 0; step < W::kBlockCols / kStepCols; ++step) visit(step);
    } else {
#pragma GCC unroll 1
        for (int step = 0; step < W::kBlockCols / kStepCols; ++step) visit(step);
    }
}

template <class Isa>
struct Int8Product {
    using F32 = typename Isa::F32;
    using I32 = typename Isa::I32;
    using U32 = typename Isa::U32;

    static constexpr TileShape kTile = Isa::kInt8Tile;
    static constexpr int kVectors = kTile.vectors;
    static constexpr bool kScalesSums = false, kStacked = false;

    template <class F>
    static constexpr bool kTakes = requires { requires F::kGroupCols >= 16; };
    template <class F>
    using Packed = PackedCodes<Isa, F>;
    template <class F>
    using Expanding = PackedCodes<Isa, F, true>;
    template <class F>
    static constexpr float kSideFactor = F::kSideFactor;

    /// Sums that must often be widened need a second set of registers, which leaves room for fewer tokens.
    template <class W>
    static constexpr int kTileTokens =
        W::kDepth * kTile.widenings >= W::kGroupCols / 4 ? kTile.tokens : larger(kTile.tokens * 2 / 3, 1);
    template <class F>
    static constexpr int kStreamTokens = [] {
        if (F::kSplitCodes && Isa::kRollsLongDecoders) return 1;
        return F::kCodebook ? smaller(kTile.stream_tokens, 2) : kTile.stream_tokens;
    }();
    template <class F>
    static constexpr bool kCheapCodes = Isa::kStreamsCheapCodes && F::kCheapCodes;

    MOEQ_INLINE static auto quad_of(const int8_t* x, int quad) {
        if constexpr (requires { Isa::quad_of(x, quad); }) {
            return Isa::quad_of(x, quad);
        } else {
            return Isa::splat(load<uint32_t>(x + 4 * quad));
        }
    }

    /// Adds the exact products of one group of a step, for `Digits` digits from `First` on.
    template <class W, int First, int Digits, int Tokens, int Vectors>
    MOEQ_INLINE static void dot_digits(const Lanes<Isa> (&b)[Vectors], int step, int group,
                                       const QuantizedBlock* const (&x)[Tokens], I32 (&dots)[Tokens][Vectors]) {
        constexpr int kQuads = W::kGroupCols / 4;
        constexpr int kOperands = Digits * Vectors;
        typename Isa::Partial partials[Tokens][kOperands];
        MOEQ_UNROLL
        for (int q = 0; q < kQuads; ++q) {
            const int quad = group * kQuads + q;
            U32 codes[kOperands];
            MOEQ_UNROLL
            for (int i = 0; i < kOperands; ++i) codes[i] = W::digits(b[i % Vectors], step, quad, First + i / Vectors);
            MOEQ_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const auto four = quad_of(x[t]->codes, quad);
                MOEQ_UNROLL
                for (int i = 0; i < kOperands; ++i) {
                    const int digit = First + i / Vectors;
                    auto& partial = partials[t][i];
                    if constexpr (W::kWraps) {
                        if (q == 0) partial = Isa::scaled_pairs(x[t]->pair_sums + group, kQuads / 4, -W::kZero);
                    }
                    const bool starts = q % W::depth(digit) == 0 && !W::kWraps;
                    partial = starts ? Isa::dot(codes[i], four) : Isa::dot_add(partial, codes[i], four);
                    if ((q + 1) % W::depth(digit) != 0 && q + 1 != kQuads) continue;
                    I32& dot = dots[t][i % Vectors];
                    dot = Isa::opaque(dot + Isa::widen(partial, W::factor(digit)));
                }
            }
        }
    }

    /// The same sums from signed bytes, whose signs move to the tokens. That costs less than cutting them in two.
    template <class W, int Tokens, int Vectors>
    MOEQ_INLINE static void dot_signed(const Lanes<Isa> (&b)[Vectors], int step,
                                       const QuantizedBlock* const (&x)[Tokens], I32 (&dots)[Tokens][Vectors]) {
        MOEQ_UNROLL
        for (int i = 0; i < Tokens * Vectors; ++i)
            dots[i / Vectors][i % Vectors] = Isa::widen(Isa::scaled_pairs(x[i / Vectors]->pair_sums, 2, 1), 128);
        MOEQ_UNROLL
        for (int quad = 0; quad < kStepQuads; ++quad) {
            MOEQ_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const U32 levels = Isa::opaque(W::codes(b[v], step, quad) ^ 0x80808080);
                MOEQ_UNROLL
                for (int t = 0; t < Tokens; ++t)
                    dots[t][v] = Isa::opaque(dots[t][v] + Isa::dot_signed(levels, quad_of(x[t]->codes, quad)));
            }
        }
    }

    /// Digits that are decoded together are multiplied together. Expanded ones take turns, and so half the registers.
    template <class W, int Tokens, int Vectors>
    MOEQ_INLINE static void dot_group(const Lanes<Isa> (&b)[Vectors], int step, int group,
                                      const QuantizedBlock* const (&x)[Tokens], I32 (&dots)[Tokens][Vectors]) {
        if constexpr (requires { requires W::kSignedBytes; }) {
            dot_signed<W>(b, step, x, dots);
        } else if constexpr (W::kDigits == 2 && requires { W::kScales; }) {
            I32 low[Tokens][Vectors] = {}, kept[Tokens][Vectors];
            dot_digits<W, 0, 1>(b, step, group, x, low);
            MOEQ_UNROLL
            for (int i = 0; i < Tokens * Vectors; ++i) kept[i / Vectors][i % Vectors] = low[i / Vectors][i % Vectors];
            asm volatile("" : "+m"(kept) : : "memory");  // or the compiler mixes the turns, and spills
            dot_digits<W, 1, 1>(b, step, group, x, dots);
            MOEQ_UNROLL
            for (int i = 0; i < Tokens * Vectors; ++i) dots[i / Vectors][i % Vectors] += kept[i / Vectors][i % Vectors];
        } else {
            dot_digits<W, 0, W::kDigits>(b, step, group, x, dots);
        }
    }

    /// A block's scales and biases, each decoded when it is needed.
    template <class W, int Vectors>
    struct LateScales {
        const Lanes<Isa> (&b)[Vectors];

        MOEQ_INLINE F32 scale(int v, int step, int group) const { return W::scale(b[v], step, group); }
        MOEQ_INLINE F32 bias(int v, int step, int group) const { return W::bias(b[v], step, group); }
    };

    /// The same, decoded together and kept in memory, so that the steps of a long block repeat none of that work.
    template <class W, int Vectors>
    struct EarlyScales {
        static constexpr int kSteps = W::kBlockCols / kStepCols;
        F32 scales[Vectors][kSteps];
        F32 biases[Vectors][kSteps];

        MOEQ_INLINE explicit EarlyScales(const Lanes<Isa> (&b)[Vectors]) {
            MOEQ_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                MOEQ_UNROLL
                for (int step = 0; step < kSteps; ++step) {
                    scales[v][step] = W::scale(b[v], step, 0);
                    biases[v][step] = W::bias(b[v], step, 0);
                }
            }
        }
        MOEQ_INLINE F32 scale(int v, int step, int /*group*/) const { return scales[v][step]; }
        MOEQ_INLINE F32 bias(int v, int step, int /*group*/) const { return biases[v][step]; }
    };

    /// Decoding early pays for the six-bit scales and minimums of Q4_K and Q5_K.
    template <class W, int Vectors>
    using Scales = std::conditional_t<Isa::kDecodesScalesEarly && W::kZero == kHasBias && W::kBlockCols == 256 &&
                                          W::kGroupCols == kStepCols,
                                      EarlyScales<W, Vectors>, LateScales<W, Vectors>>;

    template <class W, int Tokens, int Vectors>
    MOEQ_INLINE static void add_group(const Lanes<Isa> (&b)[Vectors], const auto& scales, int step, int group,
                                      const QuantizedBlock* const (&x)[Tokens], F32 (&sums)[Tokens][Vectors]) {
        I32 dots[Tokens][Vectors] = {};
        if constexpr (Isa::kSignedCodes && W::kZero > 0) {
            MOEQ_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const I32 x_sum = Isa::template sum_bytes<W::kGroupCols>(x[t]->codes + group * W::kGroupCols);
                MOEQ_UNROLL
                for (I32& dot : dots[t]) dot = x_sum * -W::kZero;
            }
        }
        dot_group<W>(b, step, group, x, dots);
        MOEQ_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            const F32 x_scale = Isa::splat(x[t]->scale);
            const F32 x_sum = Isa::splat(W::kGroupCols == kStepCols ? x[t]->sum : x[t]->half_sums[group]);
            MOEQ_UNROLL
            for (int v = 0; v < Vectors; ++v) {
                const F32 dot = Lanes<Isa>::to_float(dots[t][v]);
                const F32 scale = scales.scale(v, step, group);
                F32& sum = sums[t][v];
                if constexpr (W::kZero == kHasBias) {
                    sum = Isa::fma(scales.bias(v, step, group), x_sum, Isa::fma(dot * x_scale, scale, sum));
                } else if constexpr (Isa::kSignedCodes || W::kWraps) {
                    sum = Isa::fma(dot * x_scale, scale, sum);
                } else {
                    sum = Isa::fma(Isa::fma(dot, x_scale, x_sum * float{-W::kZero}), scale, sum);
                }
            }
        }
        // A full tile has no registers to keep the tokens' scales in until the next group.
        if constexpr (W::kGroupCols < kStepCols && Tokens > kTile.stream_tokens) asm volatile("" ::: "memory");
    }

    template <class W>
    static constexpr int kTicksPerBlock = W::kBlockCols / kStepCols;

    /// Sums the chunk's products for the tile's rows. W is PackedCodes or ExpandedCodes.
    template <class W, int Tokens, int Vectors>
    MOEQ_INLINE static void multiply(const Chunk& chunk, int64_t first_row, const void* const* tokens,
                                     Prefetcher& ahead, F32 (&sums)[Tokens][Vectors]) {
        constexpr bool kTooLong = Isa::kRollsLongDecoders && W::kBlockCols >= 128 && (Tokens > 1 || W::kDigits == 2);
        constexpr bool kUnrolled = W::kUnrolled && !kTooLong;
        const QuantizedBlock* x[Tokens];
        MOEQ_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            x[t] = static_cast<const QuantizedBlock*>(tokens[t]) + chunk.first_col / kStepCols;
        }
        for (int index = 0; index < chunk.blocks; ++index) {
            Lanes<Isa> b[Vectors] = {};
            MOEQ_UNROLL
            for (int v = 0; v < Vectors; ++v) b[v] = chunk.lanes<Isa, W>(index, first_row, v);
            const Scales<W, Vectors> scales{b};
            for_each_step<W, kUnrolled>([&](int step) MOEQ_INLINE_LAMBDA {
                ahead.tick<W::kPrefetchLevel>();
                MOEQ_UNROLL
                for (auto& lanes : b) W::begin_step(lanes, step);
                MOEQ_UNROLL
                for (int group = 0; group < kStepCols / W::kGroupCols; ++group)
                    add_group<W>(b, scales, step, group, x, sums);
                MOEQ_UNROLL
                for (int t = 0; t < Tokens; ++t) ++x[t];
                // Or the compiler keeps the words that later steps share, and spills the sums to make room.
                if constexpr (kUnrolled && W::kBlockCols >= 256) asm volatile("" ::: "memory");
            });
        }
    }

    /// Returns the number of expanded blocks.
    template <class W>
    MOEQ_INLINE static int expand(const Chunk& chunk, uint8_t* __restrict out) {
        using E = typename W::Expanded;
        constexpr int kSteps = W::kBlockCols / kStepCols;
        for (int index = 0; index < chunk.blocks; ++index, out += kSteps * E::kBlockBytes * kPanelRows) {
            for (int64_t row = 0; row < kPanelRows; row += Isa::kLanes) {
                Lanes<Isa> b = chunk.lanes<Isa, W>(index, row);
                for_each_step<W>([&](int step) MOEQ_INLINE_LAMBDA {
                    uint8_t* to = out + packed_offset(step * E::kBlockBytes, 4, row);
                    W::begin_step(b, step);
                    MOEQ_UNROLL
                    for (int i = 0; i < kStepQuads * W::kDigits; ++i) {
                        const int quad = i / W::kDigits;
                        const int digit = i % W::kDigits;
                        store(to + (digit * kStepCols + 4 * quad) * kPanelRows, W::digits(b, step, quad, digit));
                    }
                    MOEQ_UNROLL
                    for (int group = 0; group < E::kGroups; ++group) {
                        store(to + (E::kScales + 4 * group) * kPanelRows, W::scale(b, step, group));
                        if constexpr (W::kZero == kHasBias) {
                            store(to + (E::kBiases + 4 * group) * kPanelRows, W::bias(b, step, group));
                        }
                    }
                });
            }
        }
        return chunk.blocks * kSteps;
    }
};

}  // namespace moeq::cpu
