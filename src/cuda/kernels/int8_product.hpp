#pragma once

// Integer weights times int8 tokens. An instruction must sum columns that share their scales, so each lane needs a
// part of every step, where it has decoded the whole of one. The codes change hands through shared memory.

#include "cuda/kernels/products.hpp"

namespace moeq::cuda {

template <class F>
struct Int8Product {
    using Format = F;
    static constexpr int kLongest = kLongestInt8Run, kMostWarps = 12;
    static constexpr Held kHeld = Held::int8;

    MOEQ_DEVICE static void add(WarpSums<kLongest>& sums, const ChunkOperands& in, auto release_weights) {
        Factors decoded[kRows];
        MOEQ_UNROLL
        for (int row = 0; row < kRows; ++row) decoded[row] = decode(in, row);
        release_weights();
        sync_warp();
        MOEQ_ROLLED
        for (int step = 0; step < kChunkCols / kStepCols; ++step) add_step(sums, in, decoded, step);
        sync_warp();
    }

  private:
    using Source = Step<F, Memory::shared>;
    /// A lane's rows: the even and the odd one of each panel.
    static constexpr int kRows = 2 * kPanelsPerWarp;
    static constexpr int kGroups = Source::kGroups;
    static constexpr bool kHasBias = F::kZero == format::kHasBias;
    /// An integer added to the bits of this is a float already: this plus the integer.
    static constexpr float kBase = 0x1.8p23F;
    static constexpr int kBaseBits = std::bit_cast<int>(kBase);

    struct Factors {
        float scales[kGroups];
        float biases[kGroups];
    };

    /// Writes the codes as a line of its row, laid out like those of the tokens.
    MOEQ_DEVICE static Factors decode(const ChunkOperands& in, int row) {
        const Source step = in.step<F>(row / 2, row % 2);
        MOEQ_UNROLL
        for (int half = 0; half < 2; ++half) {
            const int byte = swizzled(lane_index() / 4, lane_index() % 4 * kStepCols + 16 * half), quad = 4 * half;
            at<Pack<uint32_t, 4>>(in.room + row * kLineGroupBytes + byte) = {
                step.codes(quad), step.codes(quad + 1), step.codes(quad + 2), step.codes(quad + 3)};
        }
        Factors factors;
        MOEQ_UNROLL
        for (int group = 0; group < kGroups; ++group) {
            factors.scales[group] = step.scales[group];
            factors.biases[group] = step.biases[group];
        }
        return factors;
    }

    MOEQ_DEVICE static void add_step(WarpSums<kLongest>& sums, const ChunkOperands& in, const Factors (&decoded)[kRows],
                                     int step) {
        const int lane = lane_index(), decoder = lane / 4 * 4 + step;
        uint32_t a[kPanelsPerWarp][4];
        MOEQ_UNROLL
        for (int panel = 0; panel < kPanelsPerWarp; ++panel) {
            load_matrices(a[panel], in.room + (2 * panel + lane / 8 % 2) * kLineGroupBytes +
                                        swizzled(lane % 8, step * kStepCols + lane / 16 * 16));
        }
        Factors rows[kRows] = {};
        MOEQ_UNROLL
        for (int i = 0; i < kRows * kGroups; ++i) {
            const int row = i / kGroups, group = i % kGroups;
            rows[row].scales[group] = shuffle(decoded[row].scales[group], decoder);
            if (kHasBias) rows[row].biases[group] = shuffle(decoded[row].biases[group], decoder);
        }
        MOEQ_UNROLL
        for (int first = 0; first < kLongest; first += kGroupRows) {
            if (first >= in.tokens) break;
            uint32_t b[2];
            load_matrices(b, in.codes + first * kLineBytes + swizzled(lane % 8, step * kStepCols + lane / 8 % 2 * 16));
            const auto tokens = at<Pack<Int8Step, 2>>(in.scales + int8_step_offset(first + lane % 4 * 2, step));
            MOEQ_UNROLL
            for (int group = 0; group < kGroups; ++group) add_group(sums, first / 2, a, b, rows, tokens, group);
        }
    }

    /// The columns of one scale, for eight tokens whose sums start at `first_sum`.
    MOEQ_DEVICE static void add_group(WarpSums<kLongest>& sums, int first_sum, const uint32_t (&a)[kPanelsPerWarp][4],
                                      const uint32_t (&b)[2], const Factors (&rows)[kRows],
                                      const Pack<Int8Step, 2>& tokens, int group) {
        const uint32_t halves = kGroups == 1 ? 0x0101 : 1 << (8 * group);
        const auto scaled = [&](int bits, int token) {
            return fmaf(as_float(bits), tokens[token].scale, tokens[token].scale * -kBase);
        };
        int start[4];
        float token_sums[2];
        MOEQ_UNROLL
        for (int token = 0; token < 2; ++token) {
            const uint32_t code_sums = tokens[token].half_sums;
            start[token] = start[token + 2] =
                kHasBias ? kBaseBits : dot2(code_sums, halves * (-F::kZero & 255), kBaseBits);
            token_sums[token] = scaled(dot2(code_sums, halves, kBaseBits), token);
        }
        MOEQ_UNROLL
        for (int panel = 0; panel < kPanelsPerWarp; ++panel) {
            int dots[4];
            mma_int8<kStepCols / kGroups>(dots, a[panel] + 2 * group, b + group, start);
            MOEQ_UNROLL
            for (int i = 0; i < 4; ++i) {
                const Factors& row = rows[2 * panel + i / 2];
                float& sum = sums[panel][first_sum + i];
                sum = fmaf(scaled(dots[i], i % 2), row.scales[group], sum);
                if (kHasBias) sum = fmaf(token_sums[i % 2], row.biases[group], sum);
            }
        }
    }
};

}  // namespace moeq::cuda
