#pragma once

// Weights of any format, decoded exactly to f32, times f32 activations.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

/// Columns of any format, expanded to f32.
struct ExpandedValues {
    static constexpr int kBlockCols = 16, kBlockBytes = 4 * kBlockCols;
    static constexpr bool kBlockScales = false;

    MOEQ_INLINE static auto value(const auto& b, int col) { return b.as_float(b.word(4 * col)); }
};

/// A packed format with the interface of ExpandedValues.
template <class Isa, class F>
struct PackedValues {
    static constexpr int kBlockCols = F::kBlockCols, kBlockBytes = F::kBlockBytes;
    static constexpr bool kBlockScales = F::kBlockScales;
    using Expanded = ExpandedValues;

    MOEQ_INLINE static auto value(const Lanes<Isa>& b, int col) {
        if constexpr (F::kInteger) {
            const auto code = b.to_float(b.byte_of(F::codes(b, col / 4), col % 4));
            const auto scale = F::scale(b, col / F::kGroupCols);
            if constexpr (F::kZero == format::kHasBias) {
                return Isa::fma(code, scale, F::bias(b, col / F::kGroupCols));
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
    static constexpr int kChunkCols = 128;

    template <class F>
    using Packed = PackedValues<Isa, F>;

    template <class W>
    static constexpr int kTileTokens = kTile.tokens;
    /// Integer codes are so dear to decode that expanding them costs little more.
    template <class F>
    static constexpr int kStreamTokens = F::kInteger ? 1 : kTile.stream_tokens;

    /// The columns that are unrolled together.
    template <class W>
    static constexpr int kSpanCols = smaller(W::kBlockCols, kStepCols);
    template <class W>
    static constexpr int kTicksPerBlock = W::kBlockCols / kSpanCols<W>;

    /// Calls `visit(lanes, first column in the block, first column in the chunk)` for each span.
    template <class W>
    MOEQ_INLINE static void for_each_span(const Chunk& chunk, int first_row, auto visit) {
        Lanes<Isa> b{chunk.data, first_row};
        const int cols = chunk.blocks * W::kBlockCols;
        for (int at = 0; at < cols; at += W::kBlockCols, b.block += W::kBlockBytes * kPanelRows) {
            if constexpr (W::kBlockScales) b.block_scale = chunk.scales[(chunk.first_col + at) >> chunk.scale_shift];
#pragma GCC unroll 1
            for (int span = 0; span < kTicksPerBlock<W>; ++span) {
                visit(b, span * kSpanCols<W>, at + span * kSpanCols<W>);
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
        for_each_span<W>(chunk, first_row, [&](Lanes<Isa> b, int in_block, int64_t in_chunk) MOEQ_INLINE_LAMBDA {
            ahead.tick();
            MOEQ_UNROLL
            for (int col = 0; col < kSpanCols<W>; ++col) {
                MOEQ_UNROLL
                for (int v = 0; v < kVectors; ++v) {
                    b.first_row = first_row + v * Isa::kLanes;
                    const F32 weight = W::value(b, in_block + col);
                    MOEQ_UNROLL
                    for (int t = 0; t < Tokens; ++t) {
                        sums[t][v] = Isa::fma(weight, Isa::splat(x[t][in_chunk + col]), sums[t][v]);
                    }
                }
            }
        });
    }

    /// Returns the number of expanded blocks, the last of them filled up with zeros.
    template <class W>
    MOEQ_INLINE static int expand(const Chunk& chunk, uint8_t* __restrict out) {
        for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
            for_each_span<W>(chunk, row, [&](const Lanes<Isa>& b, int in_block, int in_chunk) MOEQ_INLINE_LAMBDA {
                uint8_t* to = out + packed_offset(4 * in_chunk, 4, row);
                MOEQ_UNROLL
                for (int col = 0; col < kSpanCols<W>; ++col) {
                    store(to + 4 * col * kPanelRows, W::value(b, in_block + col));
                }
            });
        }
        const int cols = chunk.blocks * W::kBlockCols;
        const int padded = round_up(cols, ExpandedValues::kBlockCols);
        if (padded > cols) __builtin_memset(out + 4 * cols * kPanelRows, 0, 4 * (padded - cols) * kPanelRows);
        return padded / ExpandedValues::kBlockCols;
    }
};

}  // namespace moeq::cpu
