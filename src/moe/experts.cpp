#include "moeq/experts.hpp"

#include <cmath>

#include "cpu/experts.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/plan.hpp"
#include "moe/staging.hpp"

namespace moeq {
namespace {

void check_activation(const Activation& a) {
    require(a.kind >= Activation::Kind::silu && a.kind <= Activation::Kind::relu2, "activation kind ",
            static_cast<int>(a.kind), " is unknown");
    require(std::isfinite(a.alpha) && std::isfinite(a.up_offset), "activation alpha and up_offset must be finite");
    require(a.alpha == 1 || a.kind == Activation::Kind::silu, "activation alpha is for silu only");
    require(a.gate_limit > 0 && a.up_limit > 0 && a.output_limit > 0, "activation limits must be positive");
}

void check_bias(const char* name, std::span<const float> bias, const Shape& shape) {
    require(bias.empty() || (bias.data() != nullptr && std::ssize(bias) == shape.experts * shape.rows), name, " has ",
            bias.size(), " values, and must have ", shape.experts, " x ", shape.rows);
}

cpu::ExpertLayer make_cpu_layer(const gpu::ExpertsSource& source) {
    const auto& [gate, up, down, config, options, unused] = source;
    return {
        .gate = gate ? std::optional(make_projection(gate, options)) : std::nullopt,
        .up = make_projection(up, options),
        .down = make_projection(down, options),
        .gate_bias = {config.gate_bias, up->shape},
        .up_bias = {config.up_bias, up->shape},
        .down_bias = {config.down_bias, down->shape},
        .activation = config.activation,
        .weight_before_expert = config.weight_before_expert,
    };
}

void run_on_cpu(Context::State& context, const cpu::ExpertLayer& layer, const float* base, const ConstMatrix& x,
                const ConstMatrix& ids, const ConstMatrix& weights, const Matrix& y, Stopwatch watch) {
    const int64_t chunk = cpu::chunk_tokens(x.rows, layer.scratch_per_token(ids.cols));
    for (int64_t first = 0; first < x.rows; first += chunk) {
        const int64_t count = std::min(chunk, x.rows - first);
        Plan plan(context.plans, ids.slice(first, count), layer.up.shape().experts);
        layer.run(context.cpu, x.slice(first, count), plan.assignment(), plan.gather(weights.slice(first, count)),
                  base != nullptr ? base + first * y.cols : nullptr, y.slice(first, count), watch);
    }
}

}  // namespace

void check_experts(const Shape* gate, const Shape& up, const Shape& down, const ExpertsConfig& config) {
    const Shape transposed{up.experts, up.cols, up.rows};
    if (gate != nullptr) require(*gate == up, "gate has shape ", *gate, ", and must have that of up, ", up);
    require(down == transposed, "down has shape ", down, ", and must have ", transposed, " to match up");
    require(gate != nullptr || config.gate_bias.empty(), "gate_bias is set, and there is no gate");
    check_bias("gate_bias", config.gate_bias, up);
    check_bias("up_bias", config.up_bias, up);
    check_bias("down_bias", config.down_bias, down);
    check_activation(config.activation);
}

struct Experts::State {
    Context context;
    Shape shape;  ///< Of up.
    /// A layer that shares a GPU's budget has both.
    std::optional<cpu::ExpertLayer> on_cpu = {};
    std::unique_ptr<const gpu::Experts> on_gpu = {};
};

Experts::Experts(const std::optional<Operand>& gate, const Operand& up, const Operand& down,
                 const ExpertsConfig& config, const Options& options) {
    // Everything is checked before anything is packed.
    const Shape up_shape = checked_shape("up", up);
    const Shape gate_shape = gate ? checked_shape("gate", *gate) : up_shape;
    check_experts(gate ? &gate_shape : nullptr, up_shape, checked_shape("down", down), config);
    check_options(options);

    const auto state = std::make_shared<State>(State{options.context, up_shape});
    gpu::ExpertsSource source{gate ? make_bank(*gate, options) : nullptr,
                              make_bank(up, options),
                              make_bank(down, options),
                              config,
                              options,
                              {}};
    gpu::Device* gpu = options.context.state().gpu.get();
    // A single expert gets every token, so it has no need to compete for the budget.
    if (gpu == nullptr || (gpu->placement() != nullptr && up_shape.experts > 1)) {
        source.on_cpu = [&context = options.context.state(), &layer = state->on_cpu.emplace(make_cpu_layer(source))](
                            const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights, const Matrix& y) {
            run_on_cpu(context, layer, nullptr, x, ids, weights, y, Stopwatch(nullptr));
        };
    }
    if (gpu != nullptr) state->on_gpu = gpu->make_experts(source);
    state_ = state;
}

void Experts::operator()(ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y, const CallOptions& call) const {
    add_to(nullptr, x, ids, weights, y, call);
}

void Experts::add_to(const float* base, ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y,
                     const CallOptions& call) const {
    const Stopwatch watch(call.times);
    Staging staging(state_->context.state().gpu.get(), call);
    check_floats("x", x, kAny, hidden_size());
    check_integers("ids", ids, x.rows, kAny);
    check_floats("weights", weights, x.rows, ids.cols);
    check_floats("out", y, x.rows, hidden_size());
    check_overlap("out", y, "x", x);
    check_overlap("out", y, "ids", ids);
    check_overlap("out", y, "weights", weights);
    check_slot_count(ids);
    if (staging.on_host("ids", ids)) check_ids(ids, num_experts());

    if (state_->on_gpu) {
        state_->on_gpu->run({base, y.rows, y.cols}, staging.input("x", x), staging.input("ids", ids, {&y, 1}),
                            staging.input("weights", weights, {&y, 1}), staging.output("out", y), call);
        staging.finish();
    } else if (const auto& layer = state_->on_cpu) {
        run_on_cpu(state_->context.state(), *layer, base, x, ids, weights, y, watch);
    }
}

int64_t Experts::num_experts() const { return state_->shape.experts; }

int64_t Experts::hidden_size() const { return state_->shape.cols; }

int64_t Experts::intermediate_size() const { return state_->shape.rows; }

std::string Experts::explain(int64_t tokens) const {
    const std::optional<cpu::ExpertLayer>& layer = state_->on_cpu;
    std::string on_gpu = state_->on_gpu ? state_->on_gpu->explain(tokens) : "";
    if (!layer) return on_gpu;
    const std::string start = on_gpu.empty() ? "" : "cpu ";
    return concat(on_gpu, on_gpu.empty() ? "" : "\n",
                  layer->gate ? start + "gate: " + layer->gate->explain(tokens) + "\n" : "", start,
                  "up: ", layer->up.explain(tokens), "\n", start, "down: ", layer->down.explain(tokens));
}

}  // namespace moeq
