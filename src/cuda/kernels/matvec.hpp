#pragma once

// Few tokens: a block takes one row of the output and up to two panels, which are 16 rows of up and of gate, or 32 rows
// of one matrix. The warps of each slot take chunks in turn. Each quantizes its own chunk of the token, which costs
// less than a kernel of its own.

#include "cuda/kernels/outputs.hpp"
#include "cuda/kernels/rounding.hpp"
#include "cuda/kernels/step.hpp"
#include "formats/floats.hpp"
#include "formats/k_quants.hpp"

namespace moeq::cuda {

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

/// Lane 4 g + t gets the sum of `values[t]` over those four lanes.
MOEQ_DEVICE float sum_across(const float (&values)[4]) {
    const auto exchange = [](float first, float second, int bit) {
        const bool keeps_second = (lane_index() & bit) != 0;
        return (keeps_second ? second : first) + shuffle_xor(keeps_second ? first : second, bit);
    };
    const float low = exchange(values[0], values[1], 1), high = exchange(values[2], values[3], 1);
    return exchange(low, high, 2);
}

/// Adds the warps' values, each [panel][row], in order, and writes the outputs from `first_row` on.
MOEQ_DEVICE void write_matvec_outputs(const MatvecJob& job, int output, int first_row) {
    const int lane = lane_index();
    const int row = first_row + lane;
    const bool is_output = lane < (job.fused_gate ? 1 : job.panels) * kPanelRows && row < job.out.cols;
    float value = job.base.data != nullptr && is_output ? read_float(job.base, output, row) : 0;
    for (int warp = 0; warp < block_warps(); ++warp) {
        value += at<float>(shared_memory() + warp * kMatvecSharedPerWarp + 4 * lane);
    }
    float gate = shuffle_xor(value, kPanelRows);
    if (!is_output) return;
    if (job.gate_values != nullptr) gate = job.gate_values[output * job.out.stride + row];
    if (job.activate) value = activate(job.activation, job.fused_gate || job.gate_values != nullptr, gate, value);
    write_float(job.out, output, row, value);
}

/// The most warps to a processor that leave registers for all the loads of a lane's four rows.
template <class F>
constexpr int matvec_warps() {
    if (std::is_same_v<F, format::F32>) return 8;
    constexpr bool kReadsTwoRuns =
        std::is_same_v<F, format::Q3_K> || std::is_same_v<F, format::Q5_K> || std::is_same_v<F, format::Q6_K>;
    return kHasIntegerSums<F> && !kReadsTwoRuns ? 24 : 16;
}

template <class F>
MOEQ_KERNEL(matvec_warps<F>() * kWarpLanes, 1)
matvec(MOEQ_JOB MatvecJob job) {
    using Token = std::conditional_t<kHasIntegerSums<F>, Int8Token, FloatToken>;
    constexpr TileShape kShape = kTile<F>;
    constexpr int kChunkBytes = kShape.bytes / kShape.chunks;
    // Outputs vary fastest, so that the slots of one expert read its rows at the same time.
    const unsigned outputs = job.out.rows;
    const int output = block_index() % outputs, row_block = block_index() / outputs;
    const int first_panel = row_block * (job.fused_gate ? 1 : job.panels);
    const int lane = lane_index();
    const unsigned warp = uniform(warp_index());
    const int slot = output * job.slots_per_output + warp / job.warps_per_slot, first_chunk = warp % job.warps_per_slot;

    if (!job.ids_are_ready) wait_for_earlier_kernels();
    const int expert = uniform(expert_of(job.slots, slot));
    const int place = uniform(expert >= 0 ? place_of(job.slots, expert) : 0);
    const int chunks = expert >= 0 ? ceil_div(job.banks[0].cols, kChunkCols) : 0;
    const int last_panel = (job.banks[0].rows - 1) / kPanelRows;
    const Panel panels[2] = {
        {job.banks[0], job.banks[0].side, place, first_panel},
        {job.banks[1], job.banks[0].side, place, job.fused_gate ? first_panel : smaller(first_panel + 1, last_panel)}};
    const auto fetch = [&](int chunk) {
        if (chunk >= chunks) return;
        prefetch(panels[0].tiles() + int64_t{chunk} * kChunkBytes, kChunkBytes);
        if (job.panels == 2) prefetch(panels[1].tiles() + int64_t{chunk} * kChunkBytes, kChunkBytes);
    };
    fetch(first_chunk);
    fetch(first_chunk + job.warps_per_slot);

    // A lane ends with one row's sum. What finishes it is linear, so each warp does that to its own part.
    const int panel = lane / 2 % 2, in_panel = lane / 4 * 2 + lane % 2;
    Finisher finish(job.finish[panel], larger(expert, 0),
                    (first_panel + (job.fused_gate ? 0 : panel)) * kPanelRows + in_panel);
    if (first_chunk != 0) finish.bias = 0;
    const float input_weight = weight_of(job.input_weights, slot), output_weight = weight_of(job.output_weights, slot);
    if (job.ids_are_ready) wait_for_earlier_kernels();

    uint8_t* room = shared_memory() + warp * kMatvecSharedPerWarp;
    const int x_row = slot / job.slots_per_row;
    float sums[4] = {};
    for (int chunk = first_chunk; chunk < chunks; chunk += job.warps_per_slot) {
        fetch(chunk + 2 * job.warps_per_slot);
        const Token token(read_quad(job.x, x_row, chunk * kChunkCols + 4 * lane), room);
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) {
            if (i == 2 && job.panels == 1) break;
            const Panel& of = panels[i / 2];
            sums[i] = token.times(Step<F, Memory::global>(of, of.tile_of<F>(chunk), chunk, i % 2), sums[i]);
        }
    }
    const float value = finish(sum_across(sums) * input_weight) * output_weight;
    at<float>(room + 4 * (panel * kPanelRows + in_panel)) = expert >= 0 ? value : 0;
    sync_block();
    if (warp == 0) write_matvec_outputs(job, output, first_panel * kPanelRows);
}

}  // namespace moeq::cuda
