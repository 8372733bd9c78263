#pragma once

// Float weights that are not repacked, times a few tokens: dot products along the rows.
//
// Transposing such weights on the fly costs more than reading them. This kernel adds in another order than the panel
// kernels, so it is the one that `batch_invariant` rules out.

#include <utility>

#include "cpu/kernels/side_scales.hpp"

namespace moeq::cpu {

template <class Isa, class Product, class F>
struct RowKernel {
    using F32 = typename Isa::F32;
    using U32 = typename Isa::U32;
    using W = typename Product::template Packed<F>;

    static constexpr int kLanes = Isa::kLanes;
    static constexpr bool kScaled = F::kSideFactor != 0;
    static constexpr int kStreamTokens = Isa::kFloatTile.stream_tokens;
    /// Rows that advance together, each through its own part of the panel.
    static constexpr int kStreams = 4, kStreamRows = kPanelRows / kStreams;
    /// A load puts one unit in each lane, as in a packed block, but here the lanes are consecutive units of a row.
    static constexpr int kUnitBytes = F::kFields[0].unit_bytes, kLoadBytes = kUnitBytes * kLanes;
    static constexpr int kUnitCols = F::kBlockCols * kUnitBytes / F::kBlockBytes, kLoadCols = kUnitCols * kLanes;
    static constexpr int kUnitWords = kUnitCols / Product::kWordCols;
    static_assert(kUnitWords <= 2 && kStepCols % kLoadCols == 0);

    /// The activations for word `Word` of each lane's unit.
    template <int Word, int... Lane>
    MOEQ_INLINE static U32 activations(const uint8_t* x, std::integer_sequence<int, Lane...> /*lanes*/) {
        if constexpr (kUnitWords == 1) return load<U32>(x);
        return __builtin_shufflevector(load<U32>(x), load<U32>(x + sizeof(U32)), 2 * Lane + Word...);
    }

    template <int Tokens>
    MOEQ_INLINE static void add_load(const uint8_t* const (&rows)[kStreams], int64_t offset, const void* const* tokens,
                                     int64_t col, F32 (&sums)[Tokens][kStreams]) {
        constexpr std::make_integer_sequence<int, kLanes> kEachLane;
        MOEQ_UNROLL
        for (int in_unit = 0; in_unit < kUnitWords; ++in_unit) {
            MOEQ_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                const uint8_t* from = static_cast<const uint8_t*>(tokens[t]) + col * (4 / Product::kWordCols);
                const U32 x = in_unit == 0 ? activations<0>(from, kEachLane) : activations<1>(from, kEachLane);
                MOEQ_UNROLL
                for (int s = 0; s < kStreams; ++s) {
                    const U32 weights = W::word(Lanes<Isa>{rows[s] + offset, 0}, 0, in_unit);
                    sums[t][s] = Product::multiply_add(weights, x, sums[t][s]);
                }
            }
        }
    }

    /// Row `first` of each stream. Rows past the panel's last repeat it.
    MOEQ_INLINE static void locate(const Panel& panel, int first, const uint8_t* (&rows)[kStreams]) {
        const int64_t stride = panel.packed() ? 0 : panel.source->row_stride;
        MOEQ_UNROLL
        for (int s = 0; s < kStreams; ++s) {
            rows[s] = panel.data + smaller(first + s * kStreamRows, panel.rows - 1) * stride;
        }
    }

    /// The columns from `col` to `end`, of row `first` of each stream.
    template <int Tokens>
    MOEQ_INLINE static void sum_columns(const uint8_t* const (&rows)[kStreams], const uint8_t* const (&next)[kStreams],
                                        int64_t col, int64_t end, const void* const* tokens,
                                        F32 (&sums)[Tokens][kStreams]) {
        int64_t offset = col / kUnitCols * kUnitBytes;
        for (; col + kLoadCols <= end; col += kLoadCols, offset += kLoadBytes) {
            MOEQ_UNROLL
            for (const uint8_t* row : next) __builtin_prefetch(row + offset);
            add_load(rows, offset, tokens, col, sums);
        }
        if (col < end) {
            uint8_t padded[kStreams][kLoadBytes] = {};
            const uint8_t* tails[kStreams];
            MOEQ_UNROLL
            for (int s = 0; s < kStreams; ++s) {
                __builtin_memcpy(padded[s], rows[s] + offset, (end - col) * kUnitBytes / kUnitCols);
                tails[s] = padded[s];
            }
            add_load(tails, 0, tokens, col, sums);
        }
    }

    /// Adds the columns from `col` to `end` to `out`, or starts it. `side` has their scales.
    template <int Tokens>
    [[gnu::noinline]] static void multiply_rows(const PanelProduct& job, int first, int64_t col, int64_t end,
                                                const SideGroup* side, const void* const* tokens, TileRow* out) {
        const Panel& panel = job.panel;
        const uint8_t* rows[kStreams];
        const uint8_t* next[kStreams];
        locate(panel, first, rows);
        locate(first + 1 < kStreamRows && end - col == panel.cols ? panel : job.next, (first + 1) % kStreamRows, next);

        F32 sums[Tokens][kStreams] = {};
        const bool starts = col == 0;
        if constexpr (!kScaled) sum_columns(rows, next, col, end, tokens, sums);
        for (; kScaled && col < end; col += panel.scales.layout->group_cols, ++side) {
            F32 group[Tokens][kStreams] = {};
            sum_columns(rows, next, col, smaller(col + panel.scales.layout->group_cols, end), tokens, group);
            MOEQ_UNROLL
            for (int i = 0; i < Tokens * kStreams; ++i) {
                const int s = i % kStreams;
                F32& sum = sums[i / kStreams][s];
                sum = Isa::fma(group[i / kStreams][s], Isa::splat(side->scales[first + s * kStreamRows]), sum);
            }
        }
        MOEQ_UNROLL
        for (int i = 0; i < Tokens * kStreams; ++i) {
            const int row = first + i % kStreams * kStreamRows;
            const float sum = row < panel.rows ? Isa::reduce_add(sums[i / kStreams][i % kStreams]) : 0;
            float& value = out[i / kStreams].values[row];
            value = starts ? sum : value + sum;
        }
    }

    template <int Tokens = kStreamTokens>
    MOEQ_INLINE static void cover_tokens(const PanelProduct& job, int first_row, int64_t col, int64_t end,
                                         const SideGroup* side, int done = 0) {
        for (; done + Tokens <= job.count; done += Tokens) {
            multiply_rows<Tokens>(job, first_row, col, end, side, job.tokens + done, job.out + done);
        }
        if constexpr (Tokens > 1) cover_tokens<Tokens - 1>(job, first_row, col, end, side, done);
    }

    static void multiply(const PanelProduct& job) {
        constexpr int kMostGroups = kScaled ? 64 : 1;
        const int64_t cols = job.panel.cols;
        const int group_cols = kScaled ? job.panel.scales.layout->group_cols : kWholeRowGroup;
        SideGroup side[kMostGroups];
        for (int64_t col = 0; col < cols; col += int64_t{kMostGroups} * group_cols) {
            const int64_t end = smaller(cols, col + int64_t{kMostGroups} * group_cols);
            if constexpr (kScaled) {
                SideScaleLoader<Isa>::template load_groups<false>(job.panel, col, ceil_div(end - col, group_cols),
                                                                  group_cols, Product::template kSideFactor<F>, side);
            }
            for (int first = 0; first < kStreamRows; ++first) cover_tokens(job, first, col, end, side);
        }
    }
};

}  // namespace moeq::cpu
