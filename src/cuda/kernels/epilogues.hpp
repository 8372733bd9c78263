#pragma once

// What a warp of the GEMM does with its sums: it writes them, or makes the tokens of the down product.

#include "cuda/kernels/outputs.hpp"
#include "cuda/kernels/products.hpp"
#include "cuda/kernels/work.hpp"
#include "quantize/rounding.hpp"

namespace moeq::cuda {

template <int Longest>
MOEQ_DEVICE void write_sums(const GemmJob& job, const Work& work, int warp, const WarpSums<Longest>& sums) {
    const int64_t stride = job.out[0].stride;
    const int first_token = lane_index() % 4 * 2;
    MOEQ_UNROLL
    for (int panel = 0; panel < kPanelsPerWarp; ++panel) {
        const int first_row = work.panel_index(job, warp, panel) * kPanelRows;
        if (first_row >= job.banks[0].rows) return;
        float* to = work.sums(job, panel, first_row + lane_index() / 4 * 2) + first_token * stride;
        MOEQ_UNROLL
        for (int group = 0; group < Longest / kGroupRows; ++group, to += kGroupRows * stride) {
            if (group * kGroupRows >= work.run.count) break;
            const float* four = sums[panel] + 4 * group;
            MOEQ_UNROLL
            for (int i = 0; i < 2; ++i) {
                if (group * kGroupRows + first_token + i < work.run.count)
                    at<Pack<float, 2>>(to + i * stride) = {four[i], four[i + 2]};
            }
        }
    }
}

/// The gated SiLU or tanh GELU of a warp's sums, as tokens held in H. A lane's two rows are neighbouring columns of
/// those.
template <Held H, int Longest>
class Activated {
  public:
    MOEQ_DEVICE Activated(const GemmJob& job, const Work& work, int warp)
        : job_(job),
          run_(work.run),
          warp_(warp),
          col_(work.panel_index(job, warp, 0) * kPanelRows + lane_index() / 4 * 2),
          first_(col_ / kChunkCols * job.activated.rows + work.run.first_row) {}

    /// Overwrites the sums of up. For a type with scales, all the block's warps must call this.
    MOEQ_DEVICE void write(WarpSums<Longest>& sums, uint8_t* room) const {
        using enum Activation::Kind;
        Activation activation = job_.activation;
        activation.kind = activation.kind == silu ? silu : gelu_tanh;  // so that the other kinds are not compiled
        const auto finisher = [&](int bank, int odd) {
            return Finisher(job_.out[bank].finish, run_.expert, col_ + odd);
        };
        const Finisher up[2] = {finisher(0, 0), finisher(0, 1)}, gate[2] = {finisher(1, 0), finisher(1, 1)};
        float* values = sums[0];
        for_each_token([&](int token, int even) {
            MOEQ_UNROLL
            for (int odd = 0; odd < 2; ++odd) {
                const int i = even + 2 * odd;
                values[i] = choose(col_ + odd < job_.banks[0].rows,
                                   activate(activation, true, gate[odd](sums[1][i]), up[odd](values[i])), 0);
            }
            if constexpr (H == Held::bf16) {
                store(token, to_bf16_pair(values[even], values[even + 2]));
            } else {
                using rounding::magnitude_bits;
                const int32_t largest =
                    over_columns(larger(magnitude_bits(values[even]), magnitude_bits(values[even + 2])),
                                 [](int32_t a, int32_t b) { return larger(a, b); });
                if (lane_index() < 4) at<int32_t>(room + 4 * token) = largest;
            }
        });
        if constexpr (H != Held::bf16) {
            float inverses[Longest / kWarpLanes];
            find_scales(room, inverses);
            for_each_token([&](int token, int even) {
                const float inverse = shuffle(inverses[even * 2 / kWarpLanes], token % kWarpLanes);
                round_and_store(token, values[even] * inverse, values[even + 2] * inverse);
            });
        }
    }

  private:
    static constexpr TokenShape kShape = token_shape(H);
    static constexpr Precision kPrecision = H == Held::int8 ? Precision::int8 : Precision::fp8;
    /// The warps whose columns share a scale.
    static constexpr int kSharing = activation_format(kPrecision).block_cols / kPanelRows;

    /// With the index of its even row's sum. Also for tokens that only fill the last group.
    MOEQ_DEVICE void for_each_token(auto visit) const {
        MOEQ_UNROLL
        for (int group = 0; group < Longest / kGroupRows; ++group) {
            if (group * kGroupRows >= run_.count) break;
            MOEQ_UNROLL
            for (int i = 0; i < 2; ++i) visit(group * kGroupRows + lane_index() % 4 * 2 + i, 4 * group + i);
        }
    }

    /// Over the lanes that have the same tokens.
    template <class T>
    MOEQ_DEVICE static T over_columns(T value, auto combine) {
        MOEQ_UNROLL
        for (int mask = 4; mask < kWarpLanes; mask *= 2) value = combine(value, shuffle_xor(value, mask));
        return value;
    }

    /// From each warp's largest magnitudes in its room. A lane gets the inverses for every 32nd token.
    MOEQ_DEVICE void find_scales(const uint8_t* room, float (&inverses)[Longest / kWarpLanes]) const {
        sync_block();
        MOEQ_UNROLL
        for (int i = 0; i < Longest / kWarpLanes; ++i) {
            const int token = i * kWarpLanes + lane_index();
            int32_t largest = 0;
            for (int other = 0; other < kSharing && token < run_.count; ++other)
                largest =
                    larger(largest, at<int32_t>(room + (other - warp_ % kSharing) * gemm_room_bytes(H) + 4 * token));
            const rounding::BlockScale scale = rounding::block_scale<kPrecision>(as_float(largest), 1, nullptr);
            inverses[i] = scale.inverse;
            if (token < run_.count && warp_ % kSharing == 0)
                at<uint32_t>(scales_of(token)) = H == Held::int8 ? scale.stored & Int8Step::kScaleBits : scale.stored;
        }
        sync_block();
    }

    MOEQ_DEVICE uint8_t* scales_of(int token) const {
        uint8_t* of_run = job_.activated.scales + first_ * kShape.scale_bytes;
        return of_run + (H == Held::int8 ? int8_step_offset(token, col_ % kChunkCols / kStepCols) : 4 * token);
    }

    MOEQ_DEVICE void round_and_store(int token, float even, float odd) const {
        if constexpr (H == Held::fp8) {
            store(token, to_e4m3_pair(even, odd));
        } else {
            const uint32_t codes =
                rounding::round_value<kPrecision>(even).code | rounding::round_value<kPrecision>(odd).code << 8;
            store(token, static_cast<uint16_t>(codes));
            const int half_sum = over_columns(dot4(0x0101, codes, 0), [](int a, int b) { return a + b; });
            if (lane_index() < 4 && token < run_.count)
                at<int16_t>(scales_of(token) + offsetof(Int8Step, half_sums) + warp_ % 2 * 2) = half_sum;
        }
    }

    template <class Codes>
    MOEQ_DEVICE void store(int token, Codes codes) const {
        const int step = col_ % kChunkCols / kStepCols, in_step = col_ % kStepCols;
        const int byte = H == Held::bf16
                             ? in_step / 2 * 16 + step * 4
                             : (H == Held::fp8 ? in_step / 4 * 16 + step * 4 + in_step % 4 : col_ % kChunkCols);
        uint8_t* line = job_.activated.codes + first_ * kShape.code_bytes + byte / kLineBytes * kLineGroupBytes;
        const unsigned group = static_cast<unsigned>(token) / kGroupRows,
                       row = static_cast<unsigned>(token) % kGroupRows;
        if (token < run_.count)
            at<Codes>(line + group * kGroupRows * kShape.code_bytes + swizzled(row, byte % kLineBytes)) = codes;
    }

    const GemmJob& job_;
    Run run_;
    int warp_;
    int col_;
    /// The run's first token, among those of all chunks.
    int64_t first_;
};

}  // namespace moeq::cuda
