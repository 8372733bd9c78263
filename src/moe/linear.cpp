#include "moeq/linear.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/linear.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/plan.hpp"
#include "moe/staging.hpp"
#include "moe/waves.hpp"
#include "support/chunks.hpp"

namespace moeq {
namespace {

void check_no_mask(const CallOptions& call) { require(call.mask.empty(), "mask is set, and only experts take one"); }

}  // namespace

struct LinearState {
    Context context;
    std::vector<Shape> shapes;
    cpu::LinearLayer layer;
    std::unique_ptr<const gpu::Linear> on_gpu;

    LinearState(std::span<const Operand> operands, const Options& options) : context(options.context) {
        check_options(options);
        std::vector<std::shared_ptr<const Bank>> banks;
        for (const Operand& operand : operands)
            shapes.push_back(banks.emplace_back(make_bank(operand, options))->shape);
        if (const auto& gpu = context.state().multiplier) {
            on_gpu = gpu->make_linear(banks, options);
        } else {
            for (const auto& bank : banks) layer.projections.push_back(make_projection(bank, options));
        }
    }

    const Shape& shape(size_t index) const { return shapes[index]; }
    std::string explain(size_t index, int64_t tokens) const {
        return on_gpu ? on_gpu->explain(index, tokens) : layer.projections[index].explain(tokens);
    }

    /// Dense if `ids` has no data.
    void run_on_gpu(Staging& staging, const ConstMatrix& x, const ConstMatrix& ids, std::span<const Matrix> outputs,
                    const CallOptions& call) const {
        std::vector<Matrix> staged;
        if (std::ranges::any_of(outputs, [&](const Matrix& y) { return staging.on_host("out", y); })) {
            for (const Matrix& y : outputs) staged.push_back(staging.output("out", y));
        }
        on_gpu->run(staging.input("x", x, outputs), staging.input("ids", ids, outputs),
                    staged.empty() ? outputs : staged, call);
        staging.finish();
    }

    /// With a mask, the outputs of empty slots are left alone.
    void run_indexed(const ConstMatrix& x, const ConstMatrix& ids, const Matrix& y, std::span<const uint8_t> mask,
                     Stopwatch& watch) const {
        const int64_t slots = ids.cols, x_rows_per_token = x.rows / ids.rows;
        const int64_t chunk =
            chunk_tokens(ids.rows, x_rows_per_token * layer.scratch_per_row() + slots * Plan::kBytesPerSlot);
        for_each_chunk(ids.rows, chunk, [&](int64_t first, int64_t count) {
            const Plan plan(context.state().plans, ids.slice(first, count), ExpertMap(shape(0).experts), mask);
            layer.run(context.state().cpu, x.slice(first * x_rows_per_token, count * x_rows_per_token),
                      plan.assignment(), {&y, 1}, first * slots, watch);
            for (const int32_t slot : mask.empty() ? plan.empty_slots() : std::span<const int32_t>())
                std::memset(y.at(first * slots + slot), 0, y.cols * size_of(y.dtype));
        });
    }

    void run_dense(const ConstMatrix& x, std::span<const Matrix> outputs, const CallOptions& call) const {
        Stopwatch watch(call.times);
        Staging staging(context.state().gpu.get(), call);
        check_no_mask(call);
        check_floats("x", x, kAny, shape(0).cols);
        for (size_t i = 0; i < outputs.size(); ++i) {
            check_floats("out", outputs[i], x.rows, shape(i).rows);
            check_overlap("out", outputs[i], "x", x);
            for (const Matrix& earlier : outputs.first(i)) check_apart("the matrices of out", earlier, outputs[i]);
        }
        if (on_gpu) return run_on_gpu(staging, x, {}, outputs, call);
        for (const cpu::Projection& one : layer.projections)
            require(!one.bank().stock, "streamed weights are chosen by ids, even if they have one expert");
        const int64_t chunk = chunk_tokens(x.rows, layer.scratch_per_row());
        for_each_chunk(x.rows, chunk, [&](int64_t first, int64_t count) {
            const int32_t all_rows[] = {0, static_cast<int32_t>(count)};
            layer.run(context.state().cpu, x.slice(first, count), {all_rows, nullptr, count}, outputs, first, watch);
        });
    }
};

Linear::Linear(const Operand& weights, const Options& options) {
    checked_shape("weights", weights);
    state_ = std::make_shared<const LinearState>(std::span(&weights, 1), options);
}

void Linear::operator()(ConstMatrix x, Matrix y, const CallOptions& call) const {
    require(shape().experts == 1, "ids are needed to choose among ", shape().experts, " matrices");
    state_->run_dense(x, {&y, 1}, call);
}

void Linear::operator()(ConstMatrix x, ConstMatrix ids, Matrix y, const CallOptions& call) const {
    Stopwatch watch(call.times);
    Staging staging(state_->context.state().gpu.get(), call);
    check_no_mask(call);
    check_floats("x", x, kAny, shape().cols);
    check_integers("ids", ids, kAny, kAny);
    const int64_t slots = ids.cols;
    require(x.rows == ids.rows || x.rows == ids.rows * slots, "x has ", x.rows, " rows, and must have one for each of ",
            ids.rows, " tokens or for each of their ", ids.rows * slots, " slots");
    check_floats("out", y, ids.rows * slots, shape().rows);
    check_overlap("out", y, "x", x);
    check_overlap("out", y, "ids", ids);
    check_slot_count(ids);
    if (staging.on_host("ids", ids)) check_ids(ids, shape().experts);
    if (y.rows == 0) return;
    if (state_->on_gpu) return state_->run_on_gpu(staging, x, ids, {&y, 1}, call);

    const Bank& bank = state_->layer.projections[0].bank();
    if (!bank.stock) return state_->run_indexed(x, ids, y, {}, watch);

    // Every wave reads the inputs again, and an error must leave y as it was.
    std::vector<std::byte> room(y.rows * y.cols * size_of(y.dtype));
    const Matrix whole(room.data(), y.dtype, y.rows, y.cols);
    for_each_wave(state_->context.state(), bank, ids,
                  [&](std::span<const uint8_t> mask) { state_->run_indexed(x, ids, whole, mask, watch); });
    for (int64_t row = 0; row < y.rows; ++row) std::memcpy(y.at(row), whole.at(row), y.cols * size_of(y.dtype));
}

Shape Linear::shape() const { return state_->shape(0); }

std::string Linear::explain(int64_t tokens) const { return state_->explain(0, tokens); }

LinearGroup::LinearGroup(std::span<const Operand> weights, const Options& options) {
    require(!weights.empty(), "weights is empty");
    const int64_t cols = checked_shape("weights[0]", weights[0]).cols;
    for (size_t i = 0; i < weights.size(); ++i) {
        const Shape shape = checked_shape(concat("weights[", i, "]").c_str(), weights[i]);
        require(shape.experts == 1 && shape.cols == cols, "weights[", i, "] has shape ", shape,
                ", and must be one matrix of ", cols, " columns");
    }
    state_ = std::make_shared<const LinearState>(weights, options);
}

void LinearGroup::operator()(ConstMatrix x, std::span<const Matrix> y, const CallOptions& call) const {
    require(y.size() == size(), "out has ", y.size(), " matrices, and must have ", size());
    state_->run_dense(x, y, call);
}

size_t LinearGroup::size() const { return state_->shapes.size(); }

Shape LinearGroup::shape(size_t index) const {
    require(index < size(), "index ", index, " is not among the ", size(), " matrices");
    return state_->shape(index);
}

std::string LinearGroup::explain(int64_t tokens) const {
    std::string lines;
    for (size_t i = 0; i < size(); ++i) {
        lines += concat(i == 0 ? "" : "\n", i, ": ", state_->explain(i, tokens));
    }
    return lines;
}

}  // namespace moeq
