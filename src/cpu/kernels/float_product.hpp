#pragma once

// Weights of any format, decoded exactly to f32, times f32 activations.
// A block is cut into spans: the columns of a span are unrolled, and the spans are not.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

/// Columns of any format, expanded to f32.
struct ExpandedValues {
    static constexpr int kBlockCols = 16, kBlockBytes = 4 * kBlockCols, kSpanCols = kBlockCols;
    static constexpr bool kBlockScales = false;
    static constexpr int kPrefetchLevel = 2;

    MOEQ_INLINE static auto value(const auto& b, int /*span*/, int col) { return b.as_float(b.word(4 * col)); }
};

/// A packed format with the interface of ExpandedValues.
template <class Isa, class F>
struct PackedValues {
    static constexpr int kBlockCols = F::kBlockCols, kBlockBytes = F::kBlockBytes;
    static constexpr int kSpanCols = smaller(kBlockCols, kStepCols);
    static constexpr bool kBlockScales = F::kBlockScales;
    static constexpr int kPrefetchLevel = 1;
    using Expanded = ExpandedValues;

    MOEQ_INLINE static auto value(const Lanes<Isa>& b, int span, int col) {
        if constexpr (F::kInteger) {
            // Columns that share a quad or a group make the same calls, which the compiler merges.
            const int group = span * (kSpanCols / F::kGroupCols) + col / F::kGroupCols;
            const auto code = b.to_float(b.byte_of(F::codes(b, span * (kSpanCols / 4) + col / 4), col % 4));
            const auto scale = F::scale(b, group);
            if constexpr (F::kZero == format::kHasBias) {
                return Isa::fma(code, scale, F::bias(b, group));
            } else {
                return Isa::fma(code, scale, scale * float{-F::kZero});
            }
        } else {
            return F::value(b, col);
        }
    }
};

template <class Isa>
struct FloatProduct {
    using F32 = typename Isa::F32;

    static constexpr TileShape kTile = Isa::kFloatTile;
    static constexpr int kVectors = kTile.vectors;

    template <class F>
    using Packed = PackedValues<Isa, F>;

    template <class W>
    static constexpr int kTileTokens = kTile.tokens;
    /// Integer codes are so dear to decode that expanding them costs little more.
    template <class F>
    static constexpr int kStreamTokens = F::kInteger ? 1 : kTile.stream_tokens;

    template <class W>
    static constexpr int kTicksPerBlock = W::kBlockCols / W::kSpanCols;

    /// Calls `visit(decode, first column in the chunk)` for each span. `decode(row, col)` gives a vector of weights.
    template <class W>
    MOEQ_INLINE static void for_each_span(const Chunk& chunk, auto visit) {
        for (int index = 0; index < chunk.blocks; ++index) {
            const int64_t at = int64_t{index} * W::kBlockCols;
            const float block_scale = W::kBlockScales ? chunk.scales[(chunk.first_col + at) >> chunk.scale_shift] : 1;
#pragma GCC unroll 1
            for (int span = 0; span < kTicksPerBlock<W>; ++span) {
                const auto decode = [&](int row, int col) MOEQ_INLINE_LAMBDA {
                    return W::value(Lanes<Isa>{chunk.block<W>(index), row, block_scale}, span, col);
                };
                visit(decode, at + span * W::kSpanCols);
            }
        }
    }

    /// Sums the chunk's products for the tile's rows. W is PackedValues or ExpandedValues.
    template <class W, int Tokens>
    MOEQ_INLINE static void multiply(const Chunk& chunk, int first_row, const void* const* tokens,
                                     Prefetcher<Isa>& ahead, F32 (&sums)[Tokens][kVectors]) {
        const float* x[Tokens];
        MOEQ_UNROLL
        for (int t = 0; t < Tokens; ++t) x[t] = static_cast<const float*>(tokens[t]) + chunk.first_col;
        for_each_span<W>(chunk, [&](auto decode, int64_t at) MOEQ_INLINE_LAMBDA {
            ahead.template tick<W::kPrefetchLevel>();
            MOEQ_UNROLL
            for (int col = 0; col < W::kSpanCols; ++col) {
                F32 weights[kVectors];
                MOEQ_UNROLL
                for (int v = 0; v < kVectors; ++v) weights[v] = decode(first_row + v * Isa::kLanes, col);
                MOEQ_UNROLL
                for (int t = 0; t < Tokens; ++t) {
                    const F32 value = Isa::splat((x[t] + at)[col]);
                    MOEQ_UNROLL
                    for (int v = 0; v < kVectors; ++v)
                        sums[t][v] = Isa::opaque(Isa::fma(weights[v], value, sums[t][v]));
                }
            }
        });
    }

    /// Returns the number of expanded blocks, the last of them filled up with zeros.
    template <class W>
    MOEQ_INLINE static int expand(const Chunk& chunk, uint8_t* __restrict out) {
        for_each_span<W>(chunk, [&](auto decode, int64_t at) MOEQ_INLINE_LAMBDA {
            for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
                uint8_t* to = out + packed_offset(4 * static_cast<int>(at), 4, row);
                MOEQ_UNROLL
                for (int col = 0; col < W::kSpanCols; ++col) store(to + 4 * col * kPanelRows, decode(row, col));
            }
        });
        const int cols = chunk.blocks * W::kBlockCols;
        const int padded = round_up(cols, ExpandedValues::kBlockCols);
        if (padded > cols) __builtin_memset(out + 4 * cols * kPanelRows, 0, 4 * (padded - cols) * kPanelRows);
        return padded / ExpandedValues::kBlockCols;
    }
};

}  // namespace moeq::cpu
