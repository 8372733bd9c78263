#pragma once

// A warp's product of one chunk of its panel with up to 128 tokens, for each type that tensor cores multiply in.
// Weights are the instruction's A operand, in registers, and tokens its B operand, in shared memory.

#include "cuda/kernels/step.hpp"
#include "formats/fp4.hpp"

namespace moeq::cuda {

/// [group of tokens][row 2 g, then 2 g + 1][token 2 t, then 2 t + 1]
template <int Tokens>
using WarpSums = float[Tokens / 2];
/// The A operands for one line of the tokens.
using LineWeights = uint32_t[4][4];

struct ChunkOperands {
    const Panel& panel;
    const uint8_t* tile;
    int chunk;
    const uint8_t* codes;
    const uint8_t* scales;
    int tokens;

    template <class F>
    MOEQ_DEVICE Step<F, Memory::shared> step(int odd) const {
        return {panel, tile, static_cast<unsigned>(chunk), lane_index() / 4, odd, lane_index() % 4U};
    }
};

/// B operands for two instructions, from 64 bytes of one group's line.
MOEQ_DEVICE void load_tokens(uint32_t (&b)[4], const uint8_t* line, int half) {
    load_matrices(b, line + swizzled(lane_index() % 8, 64 * half + lane_index() / 8 * 16));
}

/// One group of tokens, with `mma`.
template <Operands Type>
MOEQ_DEVICE void multiply_group(float* sums, const LineWeights& a, const uint8_t* line) {
    MOEQ_UNROLL
    for (int half = 0; half < 2; ++half) {
        uint32_t b[4];
        load_tokens(b, line, half);
        mma<Type>(sums, a[2 * half], b);
        mma<Type>(sums, a[2 * half + 1], b + 2);
    }
}

/// `Tokens` of them, with `wgmma`. Their groups are `GroupBytes` apart. A register of sums must always go through
/// instructions of one width, or the assembler makes each wait for the last.
template <Operands Type, int Tokens, int GroupBytes>
MOEQ_DEVICE void multiply_span(float* sums, const LineWeights& a, const uint8_t* line, bool add) {
    constexpr int kWidth = smaller(Tokens, 64);
    constexpr uint64_t kSwizzled128 = uint64_t{1} << 62;
    const uint32_t start = shared_address(line) / 16;
    begin_wgmma();
    MOEQ_UNROLL
    for (int i = 0; i < 4; ++i) {
        MOEQ_UNROLL
        for (int first = 0; first < Tokens; first += kWidth) {
            const uint32_t address = start + (32 * i + first / kGroupRows * GroupBytes) / 16;
            wgmma<Type, kWidth>(sums + first / 2, a[i], kSwizzled128 | uint64_t{GroupBytes / 16} << 32 | address,
                                add || i != 0);
        }
    }
    end_wgmma<Tokens / 2>(sums);
}

/// Any format: the weights become bf16 in registers.
template <class F, int Longest>
struct Bf16Product {
    using Format = F;
    static constexpr int kLongest = Longest;
    static constexpr Held kHeld = Held::bf16;
    static constexpr int kGroupBytes = 2 * kLineGroupBytes;

    MOEQ_DEVICE static void add(WarpSums<kLongest>& sums, const ChunkOperands& in) {
        const Step<F, Memory::shared> rows[2] = {in.step<F>(0), in.step<F>(1)};
        MOEQ_UNROLL
        for (int line = 0; line < 2; ++line) {
            LineWeights a;
            MOEQ_UNROLL
            for (int i = 0; i < 8; ++i) {
                const Pack<uint32_t, 2> pairs = rows[i % 2].bf16_weights(4 * line + i / 2);
                a[i / 2][i % 2] = pairs[0];
                a[i / 2][i % 2 + 2] = pairs[1];
            }
            add_line(sums, a, in.codes + line * kLineGroupBytes, in.tokens);
        }
    }

    MOEQ_DEVICE static void add_line(WarpSums<kLongest>& sums, const LineWeights& a, const uint8_t* line, int tokens) {
        constexpr Operands kType = Operands::bf16;
        if (has_wgmma()) {
            if (kLongest > 64 && tokens > 64) return multiply_span<kType, kLongest, kGroupBytes>(sums, a, line, true);
            return multiply_span<kType, smaller(kLongest, 64), kGroupBytes>(sums, a, line, true);
        }
        MOEQ_UNROLL
        for (int group = 0; group < kLongest / kGroupRows; ++group) {
            if (group * kGroupRows >= tokens) break;
            multiply_group<kType>(sums + 4 * group, a, line + group * kGroupBytes);
        }
    }
};

/// E4M3 on both sides, with scales that last for whole chunks. A chunk's sums are scaled and added in f32, which
/// also keeps the tensor cores' short accumulators from losing bits.
struct Fp8Product {
    using Format = format::FP8;
    static constexpr int kLongest = kLongestRun;
    static constexpr Held kHeld = Held::fp8;

    MOEQ_DEVICE static void add(WarpSums<kLongest>& sums, const ChunkOperands& in) {
        const Step<Format, Memory::shared> rows[2] = {in.step<Format>(0), in.step<Format>(1)};
        LineWeights a;
        MOEQ_UNROLL
        for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = rows[i % 2].raw_word(i / 2);
        const float scales[2] = {rows[0].scales[0], rows[1].scales[0]};
        if (has_wgmma()) {
            if (in.tokens <= 16) return add_tokens<0, 16>(sums, a, scales, in);
            if (in.tokens <= 32) return add_tokens<0, 32>(sums, a, scales, in);
            add_tokens<0, 64>(sums, a, scales, in);
            if (in.tokens > 96) return add_tokens<64, 64>(sums, a, scales, in);
            if (in.tokens > 64) add_tokens<64, 32>(sums, a, scales, in);
            return;
        }
        MOEQ_UNROLL
        for (int group = 0; group < kLongest / kGroupRows; ++group) {
            if (group * kGroupRows >= in.tokens) break;
            float part[4] = {};
            multiply_group<Operands::e4m3>(part, a, in.codes + group * kLineGroupBytes);
            add_scaled(sums, part, group, scales, in);
        }
    }

    template <int First, int Tokens>
    MOEQ_DEVICE static void add_tokens(WarpSums<kLongest>& sums, const LineWeights& a, const float (&scales)[2],
                                       const ChunkOperands& in) {
        float part[Tokens / 2];
        multiply_span<Operands::e4m3, Tokens, kLineGroupBytes>(part, a, in.codes + First * kLineBytes, false);
        MOEQ_UNROLL
        for (int group = 0; group < Tokens / kGroupRows; ++group) {
            add_scaled(sums, part + 4 * group, First / kGroupRows + group, scales, in);
        }
    }

    MOEQ_DEVICE static void add_scaled(WarpSums<kLongest>& sums, const float* part, int group, const float (&scales)[2],
                                       const ChunkOperands& in) {
        const auto of_tokens = at<Pack<float, 2>>(in.scales + 4 * (group * kGroupRows + lane_index() % 4 * 2));
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) {
            sums[4 * group + i] = fmaf(part[i] * of_tokens[i % 2], scales[i / 2], sums[4 * group + i]);
        }
    }
};

/// E2M1 on both sides, with the block scales applied by the instruction. Lane t has word t of each step, as it is.
template <class F>
struct Fp4Product {
    using Format = F;
    static constexpr int kLongest = kLongestRun, kGroupCols = F::kGroupCols, kGroupsPerHalf = 64 / kGroupCols;
    static constexpr Held kHeld = kGroupCols == 32 ? Held::mxfp4 : Held::nvfp4;
    static constexpr bool kScalesApart = F::kSideFactor != 0;
    static constexpr int kNibbleDistance = kScalesApart ? 4 : kGroupCols / 2;
    static constexpr int kStepsPerBlock = F::kBlockCols / kStepCols, kCodesAt = F::kBlockBytes - 16 * kStepsPerBlock;

    /// Of the row that this lane supplies scales for.
    MOEQ_DEVICE static uint32_t scale_byte(const ChunkOperands& in, int group) {
        const int pair = lane_index() / 4, odd = lane_index() % 2;
        if constexpr (kScalesApart) {
            const SideRow side = in.panel.side(pair, odd);
            return side.byte(side.group_of(in.chunk * kChunkCols + group * kGroupCols));
        } else {
            constexpr int kGroupsPerBlock = F::kBlockCols / kGroupCols;
            const uint32_t code =
                Lane<F, Memory::shared>{in.tile, 8 * odd + pair, group / kGroupsPerBlock}.i8(group % kGroupsPerBlock) &
                255;
            return kGroupCols == 32 ? code : (code == 0x7F ? 0 : code & 0x7F);  // as format::NVFP4 reads it
        }
    }

    MOEQ_DEVICE static void add(WarpSums<kLongest>& sums, const ChunkOperands& in) {
        uint32_t a[2][4];
        uint32_t scales[2] = {};
        MOEQ_UNROLL
        for (int i = 0; i < 8; ++i) {
            const int step = i / 2;
            const Lane<F, Memory::shared> row{in.tile, i % 2 * 8 + lane_index() / 4, step / kStepsPerBlock};
            a[i / 4][i % 4] = row.template read<uint32_t, LoadWidth::narrow>(kCodesAt + step % kStepsPerBlock * 16 +
                                                                             lane_index() % 4 * 4);
        }
        MOEQ_UNROLL
        for (int group = 0; group < 2 * kGroupsPerHalf; ++group) {
            scales[group / kGroupsPerHalf] |= scale_byte(in, group) << (group % kGroupsPerHalf * 8);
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
