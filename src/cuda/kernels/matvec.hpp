#pragma once

// Few tokens: a block takes one slot and two panels, which are 16 rows of up and of gate, or 32 rows of one matrix.
// Its warps take chunks in turn. Each quantizes its own chunk of the token, which costs less than a kernel of its own.

#include "cuda/kernels/outputs.hpp"
#include "cuda/kernels/rounding.hpp"
#include "cuda/kernels/step.hpp"
#include "formats/floats.hpp"
#include "formats/k_quants.hpp"

namespace moeq::cuda {

inline constexpr int kMostMatvecWarps = 8;

/// A lane's step of the token, in int8.
struct Int8Token {
    Pack<uint32_t, 4> codes[2];
    int half_sums[2];
    float scale;

    /// From the warp's quads, through `room` in shared memory.
    MOEQ_DEVICE Int8Token(const Quad& quad, uint8_t* room) {
        const RoundedQuad rounded = round_quad<Precision::int8>(quad, 1);
        const int first = lane_index() % 4 * 8;
        const int half_sum = sum_over<4>(dot4(0x01010101, rounded.bytes(), 0));
        at<uint32_t>(room + 4 * lane_index()) = rounded.bytes();
        sync_warp();
        MOEQ_UNROLL
        for (int half = 0; half < 2; ++half) {
            codes[half] = at<Pack<uint32_t, 4>>(room + 4 * first + 16 * half);
            half_sums[half] = shuffle(half_sum, first + 4 * half);
        }
        scale = shuffle(rounded.scale.value, first);
        sync_warp();
    }

    template <class F>
    MOEQ_DEVICE float times(const Step<F, Memory::global>& step, float sum) const {
        constexpr int kGroups = Step<F, Memory::global>::kGroups, kQuads = 8 / kGroups;
        float product = 0;
        MOEQ_UNROLL
        for (int group = 0; group < kGroups; ++group) {
            const int code_sum = kGroups == 1 ? half_sums[0] + half_sums[1] : half_sums[group];
            int dot = F::kZero == format::kHasBias ? 0 : -F::kZero * code_sum;
            MOEQ_UNROLL
            for (int quad = group * kQuads; quad < (group + 1) * kQuads; ++quad) {
                dot = dot4(step.codes(quad), codes[quad / 4][quad % 4], dot);
            }
            const float scaled = static_cast<float>(dot);
            product = group == 0 ? step.scales[0] * scaled : fmaf(step.scales[group], scaled, product);
            if (F::kZero == format::kHasBias) product = fmaf(step.biases[group], static_cast<float>(code_sum), product);
        }
        return fmaf(product, scale, sum);
    }
};

/// A lane's step of the token, in f32.
struct FloatToken {
    Quad quads[8];

    MOEQ_DEVICE FloatToken(const Quad& quad, uint8_t* room) {
        constexpr int kStepQuads = 9;  // one more, so that the four steps are in different banks
        auto* shared = reinterpret_cast<Quad*>(room);
        shared[lane_index() / 8 * kStepQuads + lane_index() % 8] = quad;
        sync_warp();
        MOEQ_UNROLL
        for (int i = 0; i < 8; ++i) quads[i] = shared[lane_index() % 4 * kStepQuads + i];
        sync_warp();
    }

    template <class F>
    MOEQ_DEVICE float times(const Step<F, Memory::global>& step, float sum) const {
        float product = 0;
        MOEQ_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
            const Quad values = step.values(quad);
            MOEQ_UNROLL
            for (int i = 0; i < 4; ++i) product = fmaf(values[i], quads[quad][i], product);
        }
        return F::kInteger ? sum + product : fmaf(product, step.scales[0], sum);
    }
};

/// Adds the warps' sums, each [panel][row], and writes the slot's outputs from `first_row` on.
MOEQ_DEVICE void write_matvec_outputs(const MatvecJob& job, int slot, int expert, int first_row) {
    const int lane = lane_index();
    const int row = first_row + (job.fused_gate ? lane % kPanelRows : lane);
    const bool is_gate = job.fused_gate && lane >= kPanelRows;
    float value = 0;
    MOEQ_ROLLED
    for (int warp = 0; warp < block_warps(); ++warp) {
        value += at<float>(shared_memory() + warp * kMatvecSharedPerWarp + 4 * lane);
    }
    value = finished(job.finish[is_gate ? 1 : 0], expert, row, value * weight_of(job.input_weights, slot));
    float gate = shuffle_xor(value, kPanelRows);
    if (is_gate || row >= job.out.cols) return;
    if (job.gate_values != nullptr) gate = job.gate_values[slot * job.out.stride + row];
    if (job.activate) value = activate(job.activation, job.fused_gate || job.gate_values != nullptr, gate, value);
    write_float(job.out, slot, row, value);
}

/// The most blocks to a processor that leave registers for all the loads of a lane's four rows.
template <class F>
constexpr int matvec_blocks() {
    if (std::is_same_v<F, format::F32>) return 1;
    constexpr bool kReadsTwoRuns =
        std::is_same_v<F, format::Q3_K> || std::is_same_v<F, format::Q5_K> || std::is_same_v<F, format::Q6_K>;
    return kHasIntegerSums<F> && !kReadsTwoRuns ? 3 : 2;
}

template <class F>
MOEQ_KERNEL(kMostMatvecWarps* kWarpLanes, matvec_blocks<F>())
matvec(MOEQ_JOB MatvecJob job) {
    using Token = std::conditional_t<kHasIntegerSums<F>, Int8Token, FloatToken>;
    constexpr TileShape kShape = kTile<F>;
    constexpr int kChunkBytes = kShape.bytes / kShape.chunks;
    // Slots vary fastest, so that those of one expert read its rows at the same time.
    const int slot = block_index() % job.slots.count;
    const int first_panel = block_index() / job.slots.count * (job.fused_gate ? 1 : 2);
    const int lane = lane_index();
    const int warp = uniform(warp_index());
    const int chunks = ceil_div(job.banks[0].cols, kChunkCols);

    if (!job.ids_are_ready) wait_for_earlier_kernels();
    const int expert = uniform(expert_of(job.slots, slot));
    const int place = uniform(expert >= 0 ? place_of(job.slots, expert) : 0);
    const int last_panel = (job.banks[0].rows - 1) / kPanelRows;
    const Panel panels[2] = {{job.banks[0], place, first_panel},
                             {job.banks[job.fused_gate ? 1 : 0], place,
                              job.fused_gate ? first_panel : smaller(first_panel + 1, last_panel)}};
    const auto fetch = [&](int chunk) {
        if (chunk >= chunks || expert < 0) return;
        for (const Panel& panel : panels) prefetch(panel.tiles() + int64_t{chunk} * kChunkBytes, kChunkBytes);
    };
    fetch(warp);
    fetch(warp + block_warps());
    if (job.ids_are_ready) wait_for_earlier_kernels();
    if (expert < 0) {
        const int row = first_panel * kPanelRows + thread_index();
        if (thread_index() < (job.fused_gate ? 1 : 2) * kPanelRows && row < job.out.cols)
            write_float(job.out, slot, row, 0);
        return;
    }

    uint8_t* room = shared_memory() + warp * kMatvecSharedPerWarp;
    const int x_row = slot / job.slots_per_row;
    float sums[4] = {};
    for (int chunk = warp; chunk < chunks; chunk += block_warps()) {
        fetch(chunk + 2 * block_warps());
        const Token token(read_quad(job.x, x_row, chunk * kChunkCols + 4 * lane), room);
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) {
            const Panel& panel = panels[i / 2];
            sums[i] = token.times(
                Step<F, Memory::global>(panel, panel.tile_of<F>(chunk), chunk, lane / 4, i % 2, lane % 4), sums[i]);
        }
    }
    MOEQ_UNROLL
    for (int i = 0; i < 4; ++i) {
        const float sum = sum_over<4>(sums[i]);
        if (lane % 4 == 0) at<float>(room + 4 * (i / 2 * kPanelRows + lane / 2 + i % 2)) = sum;
    }
    sync_block();
    if (warp == 0) write_matvec_outputs(job, slot, expert, first_panel * kPanelRows);
}

}  // namespace moeq::cuda
