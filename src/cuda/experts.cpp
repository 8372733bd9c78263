#include "cuda/experts.hpp"

#include <algorithm>

#include "support/chunks.hpp"
#include "support/errors.hpp"

namespace moeq::cuda {

struct ExpertLayer::Chunk {
    Stages stages;
    std::array<Placed, 3> matrices;
    ConstMatrix base;
    ConstMatrix x;
    /// One of these has the routing weights.
    ConstMatrix input_weights;
    ConstMatrix output_weights;
    Matrix y;
    runtime::Stream stream;
    StageTimer& timer;
};

ExpertLayer::ExpertLayer(Gpu& gpu, std::span<const BankLayout* const> layouts, const ExpertsConfig& config,
                         const Options& options)
    : gpu_(gpu), activation_(config.activation), weight_before_expert_(config.weight_before_expert) {
    const std::span<const float> biases[] = {config.down_bias, config.up_bias, config.gate_bias};
    for (size_t role = 0; role < layouts.size(); ++role)
        projections_.emplace_back(gpu, *layouts[role], biases[role], Choices::of(options));
    if (gated()) projections_[kGate].agree_with(projections_[kUp]);
}

bool ExpertLayer::wants_matvec(const Load& load) const {
    return std::ranges::all_of(projections_, [&](const Projection& one) { return one.wants_matvec(load); });
}

void ExpertLayer::run(const Whereabouts& where, const ConstMatrix& base, const ConstMatrix& x, const ConstMatrix& ids,
                      const ConstMatrix& weights, const Matrix& y, runtime::Stream stream, StageTimer& timer) const {
    const Projection &up = projections_[kUp], &down = projections_[kDown];
    const int64_t per_slot = token_bytes(down) + std::max(token_bytes(up) + 2 * sums_bytes(up), sums_bytes(down));
    const int64_t most = chunk_tokens(x.rows, ids.cols, per_slot);
    for (int64_t first = 0; first < x.rows; first += most) {
        const int64_t count = std::min(most, x.rows - first);
        const auto part = [&](const ConstMatrix& all) { return all.data != nullptr ? all.slice(first, count) : all; };
        Chunk chunk{.stages = {gpu_, part(ids), up.shape().experts, where.places, stream},
                    .matrices = {},
                    .base = part(base),
                    .x = part(x),
                    .input_weights = weight_before_expert_ ? part(weights) : ConstMatrix(),
                    .output_weights = weight_before_expert_ ? ConstMatrix() : part(weights),
                    .y = y.slice(first, count),
                    .stream = stream,
                    .timer = timer};
        for (size_t role = 0; role < projections_.size(); ++role)
            chunk.matrices[role] = {&projections_[role], where.views[role]};
        if (ids.cols == 0) {
            chunk.stages.run_combine({}, {}, chunk.base, chunk.y);
        } else {
            wants_matvec(chunk.stages.load()) ? run_matvec(chunk) : run_gemm(chunk);
        }
        timer.lap(&StageTimes::combine);
    }
}

void ExpertLayer::run_matvec(Chunk& chunk) const {
    const Stages& stages = chunk.stages;
    const bool fused = gated() && projections_[kGate].matches(projections_[kUp]);
    // The down product adds a token's slots itself, if one block can have a warp for each.
    const bool adds_slots = stages.slots().ids.cols <= projections_[kDown].kernels().matvec_warps;
    Matrix gate, hidden, outputs;
    size_t scratch_bytes = 0;
    const gpu::Scratch scratch = gpu_.scratch.carve(chunk.stream, [&](Carver& carver) {
        const auto take = [&](const Projection& writer) {
            const int64_t stride = sums_bytes(writer) / 4, slots = stages.slots().count;
            return Matrix(take_lines<float>(carver, slots * stride), slots, writer.shape().rows, stride);
        };
        if (gated() && !fused) gate = take(projections_[kGate]);
        hidden = take(projections_[kUp]);
        outputs = adds_slots ? chunk.y : take(projections_[kDown]);
        scratch_bytes = carver.used();
    });
    gpu_.clear_for_probe(scratch, scratch_bytes, chunk.stream);

    MatvecJob job{};
    job.x = chunk.x;
    job.input_weights = chunk.input_weights;
    if (gate.data != nullptr) {
        job.out = gate;
        stages.run_matvec(job, chunk.matrices[kGate]);
        job.gate_values = static_cast<const float*>(gate.data);
    }
    job.activate = true;
    job.activation = activation_;
    job.out = hidden;
    stages.run_matvec(job, chunk.matrices[kUp], fused ? chunk.matrices[kGate] : Placed());
    chunk.timer.lap(&StageTimes::gate_up);
    gpu_.record("intermediate", hidden.data, hidden.rows * hidden.stride * sizeof(float), chunk.stream);

    job = {};
    job.ids_are_ready = true;
    job.x = hidden;
    job.out = outputs;
    if (adds_slots) {
        job.output_weights = chunk.output_weights;
        job.base = chunk.base;
    }
    stages.run_matvec(job, chunk.matrices[kDown]);
    chunk.timer.lap(&StageTimes::down);
    if (adds_slots) return;
    stages.run_combine({static_cast<float*>(outputs.data), outputs.stride, 0, 1, nullptr, {}}, chunk.output_weights,
                       chunk.base, chunk.y);
}

void ExpertLayer::run_gemm(Chunk& chunk) const {
    Stages& stages = chunk.stages;
    const Projection &up = projections_[kUp], &down = projections_[kDown];
    const bool together = gated() && projections_[kGate].matches(up) && up.held() != Held::f32;
    const int longest_run = Projection::longest_run(projections_, stages.load());
    Tiling tilings[3] = {};
    for (size_t role = 0; role < projections_.size(); ++role) {
        tilings[role] = projections_[role].tiling(stages.load(), longest_run, together && role != kDown ? 2 : 1);
    }
    // The first product applies the usual activations itself, if it has whole sums.
    const bool is_usual = activation_.kind == Activation::Kind::silu || activation_.kind == Activation::Kind::gelu_tanh;
    const bool activates = together && up.can_feed(down, tilings[kUp]) && is_usual && !weight_before_expert_;
    Tokens inputs{}, hidden{};
    Sums sums[3] = {};
    size_t scratch_bytes = 0;
    const gpu::Scratch scratch = gpu_.scratch.carve(chunk.stream, [&](Carver& carver) {
        stages.carve_plan(carver, longest_run);
        hidden = stages.carve_tokens(carver, down);
        // The down product writes over what only the first ones need.
        Carver later = carver;
        sums[kDown] = Stages::carve_sums(later, down, tilings[kDown], hidden);
        inputs = stages.carve_tokens(carver, up);
        for (size_t role = kUp; role < projections_.size(); ++role) {
            sums[role] = Stages::carve_sums(carver, projections_[role], tilings[role], activates ? Tokens() : inputs);
        }
        if (later.used() > carver.used()) carver = later;
        scratch_bytes = carver.used();
    });
    gpu_.clear_for_probe(scratch, scratch_bytes, chunk.stream);
    const auto multiply = [&](Role role, size_t count, const Tokens& tokens, const Tokens& activated = {}) {
        stages.run_gemm(tilings[role], tokens, {&chunk.matrices[role], count}, {&sums[role], count}, activated,
                        activation_);
    };

    stages.run_plan();
    chunk.timer.lap(&StageTimes::plan);
    gpu_.record("plan.begins", stages.plan().first_row, up.shape().experts * sizeof(int32_t), chunk.stream);
    gpu_.record("plan.ranks", stages.plan().rank, stages.slots().count * sizeof(int32_t), chunk.stream);
    ScatterJob scatter{};
    scatter.x = chunk.x;
    stages.run_scatter(scatter, up, inputs);
    chunk.timer.lap(&StageTimes::quantize);
    multiply(kUp, together ? 2 : 1, inputs, activates ? hidden : Tokens());
    if (gated() && !together) multiply(kGate, 1, inputs);
    chunk.timer.lap(&StageTimes::gate_up);

    scatter = {};
    scatter.gate = sums[kGate];
    scatter.up = sums[kUp];
    scatter.activation = activation_;
    scatter.input_weights = chunk.input_weights;
    if (!activates) stages.run_scatter(scatter, down, hidden);
    chunk.timer.lap(&StageTimes::quantize);
    const int64_t row_bytes = ceil_div(down.shape().cols, kChunkCols) * token_shape(down.held()).code_bytes;
    gpu_.record("intermediate", hidden.codes, hidden.rows * row_bytes, chunk.stream);
    multiply(kDown, 1, hidden);
    chunk.timer.lap(&StageTimes::down);
    stages.run_combine(sums[kDown], chunk.output_weights, chunk.base, chunk.y);
}

std::string ExpertLayer::explain(int64_t tokens) const {
    const int64_t experts = projections_[kUp].shape().experts;
    const Load load{std::clamp<int64_t>(tokens, 1, 1 << 20) * experts, experts};
    const auto line = [&](Role role) { return projections_[role].explain(load, wants_matvec(load)); };
    return concat(gated() ? "gate: " + line(kGate) + "\n" : "", "up: ", line(kUp), "\ndown: ", line(kDown));
}

}  // namespace moeq::cuda
