#pragma once

// Integer weights times int8 activations. For each group of columns:
//
//     sum += scale * (x.scale * dot(codes, x.codes)) + bias * x.sum
//
// The dot product is exact, and the order of the float operations is the same for any tile shape.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"

namespace moeq::cpu {

inline constexpr int kStepQuads = kStepCols / 4;

/// A step of any integer format, expanded: a byte for each digit of each code, then f32 scales and biases.
template <int Digits, int Depth, int GroupCols>
struct ExpandedCodes {
    static constexpr int kDigits = Digits, kDepth = Depth, kGroupCols = GroupCols;
    static constexpr int kGroups = kStepCols / GroupCols;
    static constexpr int kScales = Digits * kStepCols, kBiases = kScales + 4 * kGroups;
    static constexpr int kBlockCols = kStepCols, kBlockBytes = kBiases + 4 * kGroups;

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
    using Expanded = ExpandedCodes<kDigits, kDepth, kGroupCols>;

    MOEQ_INLINE static auto digits(const Lanes<Isa>& b, int quad, int digit) {
        return kDigits == 1 ? F::codes(b, quad) : (F::codes(b, quad) >> (4 * digit)) & 0x0F0F0F0F;
    }
    MOEQ_INLINE static auto scale(const Lanes<Isa>& b, int group) { return F::scale(b, group); }
    MOEQ_INLINE static auto bias(const Lanes<Isa>& b, int group) { return bias_of<F>(b, group); }
};

template <class Isa>
struct Int8Product {
    using F32 = typename Isa::F32;
    using I32 = typename Isa::I32;
    using U32 = typename Isa::U32;

    static constexpr TileShape kTile = Isa::kInt8Tile;
    static constexpr int kVectors = kTile.vectors;
    static constexpr int kChunkCols = 256;

    template <class F>
    using Packed = PackedCodes<Isa, F>;

    /// The groups of one step, for `Tokens` tokens and the tile's rows.
    template <class W, int Tokens>
    MOEQ_INLINE static void add_step(const uint8_t* block, int first_row, int step,
                                     const QuantizedBlock* const (&x)[Tokens], int at, F32 (&sums)[Tokens][kVectors]) {
        constexpr int kGroupQuads = W::kGroupCols / 4;
        constexpr int kGroups = kStepCols / W::kGroupCols;
        const auto lanes = [&](int v) { return Lanes<Isa>{block, first_row + v * Isa::kLanes}; };
        MOEQ_UNROLL
        for (int group = 0; group < kGroups; ++group) {
            I32 dots[Tokens][kVectors] = {};
            typename Isa::Partial partials[Tokens][kVectors];
            MOEQ_UNROLL
            for (int index = 0; index < W::kDigits * kGroupQuads; ++index) {
                const int digit = index / kGroupQuads;
                const int in_group = index % kGroupQuads;
                const int quad = group * kGroupQuads + in_group;
                const bool opens = in_group % W::kDepth == 0;
                const bool closes = (in_group + 1) % W::kDepth == 0 || in_group + 1 == kGroupQuads;
                U32 codes[kVectors];
                MOEQ_UNROLL
                for (int v = 0; v < kVectors; ++v) codes[v] = W::digits(lanes(v), step * kStepQuads + quad, digit);
                MOEQ_UNROLL
                for (int t = 0; t < Tokens; ++t) {
                    const U32 four = Isa::splat(load<uint32_t>(x[t][at].codes + 4 * quad));
                    MOEQ_UNROLL
                    for (int v = 0; v < kVectors; ++v) {
                        auto& partial = partials[t][v];
                        partial = opens ? Isa::dot(codes[v], four) : Isa::dot_add(partial, codes[v], four);
                        if (closes) dots[t][v] = Isa::opaque(dots[t][v] + Isa::widen(partial, digit == 0 ? 1 : 16));
                    }
                }
            }
            MOEQ_UNROLL
            for (int v = 0; v < kVectors; ++v) {
                const F32 scale = W::scale(lanes(v), step * kGroups + group);
                const F32 bias = W::bias(lanes(v), step * kGroups + group);
                MOEQ_UNROLL
                for (int t = 0; t < Tokens; ++t) {
                    const float x_sum = kGroups == 1 ? x[t][at].sum : x[t][at].half_sums[group];
                    const F32 dot = Lanes<Isa>::to_float(dots[t][v]) * x[t][at].scale;
                    sums[t][v] = Isa::fma(bias, Isa::splat(x_sum), Isa::fma(dot, scale, sums[t][v]));
                }
            }
        }
    }

    template <class W>
    static constexpr int kTicksPerBlock = W::kBlockCols / kStepCols;

    /// Sums the chunk's products for the tile's rows. W is PackedCodes or ExpandedCodes.
    template <class W, int Tokens>
    MOEQ_INLINE static void multiply(const Chunk& chunk, int first_row, const void* const* tokens,
                                     Prefetcher<Isa>& ahead, F32 (&sums)[Tokens][kVectors]) {
        const QuantizedBlock* x[Tokens];
        MOEQ_UNROLL
        for (int t = 0; t < Tokens; ++t) {
            x[t] = static_cast<const QuantizedBlock*>(tokens[t]) + chunk.first_col / kStepCols;
        }
        constexpr int kSteps = W::kBlockCols / kStepCols;
        const uint8_t* block = chunk.data;
        for (int at = 0; at < chunk.blocks * kSteps; at += kSteps, block += W::kBlockBytes * kPanelRows) {
            MOEQ_UNROLL
            for (int step = 0; step < kSteps; ++step) {
                ahead.tick();
                add_step<W>(block, first_row, step, x, at + step, sums);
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
                const Lanes<Isa> b{chunk.data + index * W::kBlockBytes * kPanelRows, row};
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
                        store(to + (E::kBiases + 4 * group) * kPanelRows, W::bias(b, step * E::kGroups + group));
                    }
                }
            }
        }
        return chunk.blocks * kSteps;
    }
};

}  // namespace moeq::cpu
