#pragma once

// The products of formats that tensor cores take as they are.

#include "cuda/kernels/products.hpp"
#include "formats/fp4.hpp"

namespace moeq::cuda {

/// E4M3 on both sides, with scales that last for whole chunks. A chunk's sums are scaled and added in f32, which
/// also keeps the tensor cores' short accumulators from losing bits.
struct Fp8Product {
    using Format = format::FP8;
    static constexpr int kMostWarps = 8, kLongest = kLongestRun;
    static constexpr Held kHeld = Held::fp8;
    using RowScales = Pack<float, 2>;

    /// Looking a scale up takes long, so the lanes that have the same rows each look ahead to another chunk. If all
    /// rows are alike, that is the whole warp.
    RowScales looked_up[kPanelsPerWarp] = {};

    MOEQ_DEVICE void add(WarpSums<kLongest>& sums, const ChunkOperands& in, auto release_weights) {
        const bool rows_are_alike = in.panels[0].bank.side.scales.row_bytes == 0;
        const int last = rows_are_alike ? kWarpLanes - 1 : 3;
        if (in.is_first || (in.chunk & last) == 0) {
            const unsigned col = ((in.chunk & ~last) + (lane_index() & last)) * kChunkCols;
            MOEQ_UNROLL
            for (int i = 0; i < 2 * kPanelsPerWarp; ++i) {
                const SideRows& side = in.panels[i / 2].side;
                looked_up[i / 2][i % 2] = side.scale<Format>(i % 2, side.group_of(col));
            }
        }
        const int from = (lane_index() & ~last) + (in.chunk & last);
        if (has_wgmma()) {
            if (in.tokens <= kSpan) return add_span<kSpan, false>(sums, in, from, release_weights);
            return rows_are_alike ? add_span<kLongest, true>(sums, in, from, release_weights)
                                  : add_span<kLongest, false>(sums, in, from, release_weights);
        }
        LineWeights a[kPanelsPerWarp];
        load(a[0], in, 0);
        load(a[1], in, 1);
        const RowScales scales[] = {scales_of<false>(0, from), scales_of<false>(1, from)};
        MOEQ_UNROLL
        for (int group = 0; group < kLongest / kGroupRows; ++group) {
            if (group * kGroupRows >= in.tokens) break;
            float parts[kPanelsPerWarp][4] = {};
            multiply_group<Operands::e4m3>(parts[0], parts[1], a, in.codes + group * kLineGroupBytes);
            MOEQ_UNROLL
            for (int panel = 0; panel < kPanelsPerWarp; ++panel)
                add_scaled(sums[panel], parts[panel], group, scales[panel], in);
        }
        release_weights();
    }

    MOEQ_DEVICE static void load(LineWeights& a, const ChunkOperands& in, int panel) {
        MOEQ_UNROLL
        for (int i = 0; i < 16; ++i) {
            const Lane<Format, Memory::shared> row{in.tile<Format>(panel), i % 2 * 8 + lane_index() / 4,
                                                   lane_index() % 4};
            a[i / 4][i % 4] = Step<Format, Memory::shared>::raw_word_of(row, i / 2);
        }
    }

    template <bool RowsAreAlike>
    MOEQ_DEVICE RowScales scales_of(int panel, int from) const {
        const float even = shuffle(looked_up[panel][0], from);
        return {even, RowsAreAlike ? even : shuffle(looked_up[panel][1], from)};
    }

    /// Where rows share their scales, applying them takes a quarter less.
    template <int Tokens, bool RowsAreAlike>
    MOEQ_DEVICE void add_span(WarpSums<kLongest>& sums, const ChunkOperands& in, int from, auto release_weights) const {
        MOEQ_UNROLL
        for (int panel = 0; panel < kPanelsPerWarp; ++panel) {
            LineWeights a;
            load(a, in, panel);
            const RowScales scales = scales_of<RowsAreAlike>(panel, from);
            float part[Tokens / 2];
            begin_wgmma(a);
            start_span<Operands::e4m3, Tokens, kLineGroupBytes>(part, a, in.codes, false);
            commit_wgmma();
            if (panel == kPanelsPerWarp - 1) release_weights();  // while there is nothing else to do
            wait_for_wgmma<0>();
            sums_have_landed<Tokens / 2>(part);
            MOEQ_UNROLL
            for (int group = 0; group < Tokens / kGroupRows; ++group)
                add_scaled(sums[panel], part + 4 * group, group, scales, in);
        }
    }

    MOEQ_DEVICE static void add_scaled(float* sums, const float* part, int group, const RowScales& scales,
                                       const ChunkOperands& in) {
        const auto of_tokens = at<Pack<float, 2>>(in.scales + 4 * (group * kGroupRows + lane_index() % 4 * 2));
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i)
            sums[4 * group + i] = fmaf(part[i], of_tokens[i % 2] * scales[i / 2], sums[4 * group + i]);
    }
};

/// E2M1 on both sides, with the block scales applied by the instruction. Lane t has word t of each step, as it is.
template <class F>
struct Fp4Product {
    using Format = F;
    static constexpr int kMostWarps = 8, kLongest = kLongestRun, kGroupCols = F::kGroupCols,
                         kGroupsPerHalf = 64 / kGroupCols;
    static constexpr Held kHeld = kGroupCols == 32 ? Held::mxfp4 : Held::nvfp4;
    static constexpr bool kScalesApart = F::kSideFactor != 0;
    static constexpr int kNibbleDistance = kScalesApart ? 4 : kGroupCols / 2;
    static constexpr int kStepsPerBlock = F::kBlockCols / kStepCols, kCodesAt = F::kBlockBytes - 16 * kStepsPerBlock;

    /// Of the row that this lane supplies scales for.
    MOEQ_DEVICE static uint32_t scale_byte(const ChunkOperands& in, int panel, int group) {
        const int pair = lane_index() / 4, odd = lane_index() % 2;
        if constexpr (kScalesApart) {
            const SideRows& side = in.panels[panel].side;
            return side.scale_byte(odd, side.group_of(in.chunk * kChunkCols + group * kGroupCols));
        } else {
            constexpr int kGroupsPerBlock = F::kBlockCols / kGroupCols;
            const uint32_t code =
                Lane<F, Memory::shared>{in.tile<F>(panel), 8 * odd + pair, group / kGroupsPerBlock}.i8(
                    group % kGroupsPerBlock) &
                255;
            return kGroupCols == 32 ? code : (code == 0x7F ? 0 : code & 0x7F);  // as format::NVFP4 reads it
        }
    }

    MOEQ_DEVICE static void add(WarpSums<kLongest>& sums, const ChunkOperands& in, auto release_weights) {
        MOEQ_UNROLL
        for (int panel = 0; panel < kPanelsPerWarp; ++panel) add_panel(sums[panel], in, panel);
        release_weights();
    }

    MOEQ_DEVICE static void add_panel(float* sums, const ChunkOperands& in, int panel) {
        uint32_t a[2][4];
        uint32_t scales[2] = {};
        MOEQ_UNROLL
        for (int i = 0; i < 8; ++i) {
            const int step = i / 2;
            const Lane<F, Memory::shared> row{in.tile<F>(panel), i % 2 * 8 + lane_index() / 4, step / kStepsPerBlock};
            a[i / 4][i % 4] = row.template read<uint32_t, LoadWidth::narrow>(kCodesAt + step % kStepsPerBlock * 16 +
                                                                             lane_index() % 4 * 4);
        }
        MOEQ_UNROLL
        for (int group = 0; group < 2 * kGroupsPerHalf; ++group) {
            scales[group / kGroupsPerHalf] |= scale_byte(in, panel, group) << (group % kGroupsPerHalf * 8);
        }
        MOEQ_UNROLL
        for (int group = 0; group < kLongest / kGroupRows; ++group) {
            if (group * kGroupRows >= in.tokens) break;
            uint32_t b[4];
            load_tokens(b, in.codes + group * kLineGroupBytes, 0);
            const uint8_t* token = in.scales + (group * kGroupRows + lane_index() / 4) * 2 * kGroupsPerHalf;
            MOEQ_UNROLL
            for (int half = 0; half < 2; ++half) {
                using Scales = std::conditional_t<kGroupCols == 32, uint16_t, uint32_t>;
                mma_fp4<kGroupCols>(sums + 4 * group, a[half], b + 2 * half, scales[half],
                                    at<Scales>(token + half * kGroupsPerHalf));
            }
        }
    }
};

}  // namespace moeq::cuda
