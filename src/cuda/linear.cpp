#include "cuda/linear.hpp"

#include <algorithm>

namespace moeq::cuda {
namespace {

/// Whether the sums are the outputs, and the kernel's wide stores fit them.
bool takes_sums(const Matrix& y, const Sums& sums) {
    return sums.splits == 1 && sums.row_scales == nullptr && sums.finish.expert_scales == nullptr &&
           y.dtype == DType::f32 && y.cols % kPanelRows == 0 && y.stride % 2 == 0 &&
           reinterpret_cast<uintptr_t>(y.data) % 8 == 0;
}

}  // namespace

Linear::Linear(Gpu& gpu, std::vector<std::shared_ptr<const Resident>> banks, const Choices& choices)
    : gpu_(gpu), banks_(std::move(banks)) {
    for (const auto& bank : banks_) projections_.emplace_back(gpu, bank->layout(), std::span<const float>(), choices);
}

bool Linear::wants_matvec(const Load& load) const {
    return std::ranges::all_of(projections_, [&](const Projection& one) { return one.wants_matvec(load); });
}

void Linear::run(const ConstMatrix& x, const ConstMatrix& ids, std::span<const Matrix> outputs,
                 const CallOptions& call) const {
    if (outputs[0].rows == 0) return;
    const runtime::UseDevice current(gpu_.index);
    StageTimer timer(call);
    const bool dense = ids.data == nullptr;
    const int64_t tokens = dense ? x.rows : ids.rows, slots = dense ? 1 : ids.cols, x_rows = x.rows / tokens;
    int64_t per_slot = 0;
    for (const Projection& one : projections_) per_slot = std::max(per_slot, token_bytes(one) + sums_bytes(one));
    const int64_t most = chunk_tokens(tokens, slots, per_slot);

    for (int64_t first = 0; first < tokens; first += most) {
        const int64_t count = std::min(most, tokens - first);
        Stages stages(gpu_, dense ? ConstMatrix(nullptr, DType::i32, count, 1) : ids.slice(first, count),
                      projections_[0].shape().experts, nullptr, call.stream);
        const ConstMatrix inputs = x.slice(first * x_rows, count * x_rows);
        if (!wants_matvec(stages.load())) {
            run_gemm(stages, inputs, outputs, first * slots, call.stream, timer);
            continue;
        }
        for (size_t i = 0; i < outputs.size(); ++i) {
            MatvecJob job{};
            job.ids_are_ready = dense;
            job.x = inputs;
            job.out = outputs[i].slice(first * slots, count * slots);
            stages.run_matvec(job, {&projections_[i], banks_[i]->view()});
        }
        timer.lap(&StageTimes::down);
    }
    timer.finish();
}

void Linear::run_gemm(Stages& stages, const ConstMatrix& x, std::span<const Matrix> outputs, int64_t first_output,
                      runtime::Stream stream, StageTimer& timer) const {
    Carver after_plan;  // which each product uses in turn
    const gpu::Scratch scratch = gpu_.scratch.carve(stream, [&](Carver& carver) {
        stages.carve_plan(carver, Projection::longest_run(projections_, stages.load()));
        after_plan = carver;
        for (const Projection& projection : projections_) {
            Carver one = after_plan;
            Stages::carve_sums(one, projection, stages.tiling(projection), stages.carve_tokens(one, projection));
            if (one.used() > carver.used()) carver = one;
        }
    });

    stages.run_plan();
    timer.lap(&StageTimes::plan);
    ScatterJob scatter{};
    scatter.x = x;
    for (size_t i = 0; i < outputs.size(); ++i) {
        Carver carver = after_plan;
        const Tokens tokens = stages.carve_tokens(carver, projections_[i]);
        if (i == 0 || !projections_[i].holds_like(projections_[i - 1]))
            stages.run_scatter(scatter, projections_[i], tokens);
        timer.lap(&StageTimes::quantize);
        const Placed matrix{&projections_[i], banks_[i]->view()};
        const Tiling tiling = stages.tiling(projections_[i]);
        const Matrix y = outputs[i].slice(first_output, stages.slots().count);
        Sums sums = Stages::carve_sums(carver, projections_[i], tiling, tokens);
        const bool direct = stages.plan().runs == nullptr && takes_sums(y, sums);
        if (direct) sums = {static_cast<float*>(y.data), y.stride, 0, 1, nullptr, {}};
        stages.run_gemm(tiling, tokens, {&matrix, 1}, {&sums, 1});
        timer.lap(&StageTimes::down);
        if (!direct) stages.run_combine(sums, {}, {}, y);
        timer.lap(&StageTimes::combine);
    }
}

std::string Linear::explain(size_t index, int64_t tokens) const {
    const int64_t experts = projections_[index].shape().experts;
    const Load load{std::clamp<int64_t>(tokens, 1, 1 << 20) * experts, experts};
    return projections_[index].explain(load, wants_matvec(load));
}

}  // namespace moeq::cuda
