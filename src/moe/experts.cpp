#include "moeq/experts.hpp"

#include <cmath>

#include "cpu/experts.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/plan.hpp"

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

/// Checks everything before it packs anything.
cpu::ExpertLayer make_layer(const std::optional<Operand>& gate, const Operand& up, const Operand& down,
                            const ExpertsConfig& config, const Options& options) {
    const Shape up_shape = checked_shape("up", up);
    const Shape gate_shape = gate ? checked_shape("gate", *gate) : up_shape;
    const Shape down_shape = checked_shape("down", down);
    check_experts(gate ? &gate_shape : nullptr, up_shape, down_shape, config);
    check_options(options);
    return {
        .gate = gate ? std::optional(make_projection(*gate, options)) : std::nullopt,
        .up = make_projection(up, options),
        .down = make_projection(down, options),
        .gate_bias = {config.gate_bias, up_shape},
        .up_bias = {config.up_bias, up_shape},
        .down_bias = {config.down_bias, down_shape},
        .activation = config.activation,
        .weight_before_expert = config.weight_before_expert,
    };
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
    cpu::ExpertLayer layer;
};

Experts::Experts(const std::optional<Operand>& gate, const Operand& up, const Operand& down,
                 const ExpertsConfig& config, const Options& options)
    : state_(new State{options.context, make_layer(gate, up, down, config, options)}) {}

void Experts::operator()(ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y, const CallOptions& call) const {
    add_to(nullptr, x, ids, weights, y, call);
}

void Experts::add_to(const float* base, ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y,
                     const CallOptions& call) const {
    Stopwatch watch(call.times);
    check_call(call);
    check_floats("x", x, kAny, hidden_size());
    check_integers("ids", ids, x.rows, kAny);
    check_floats("weights", weights, x.rows, ids.cols);
    check_floats("out", y, x.rows, hidden_size());
    check_overlap("out", y, "x", x);
    check_overlap("out", y, "ids", ids);
    check_overlap("out", y, "weights", weights);
    check_ids(ids, num_experts());

    Context::State& context = state_->context.state();
    const int64_t chunk = cpu::chunk_tokens(x.rows, state_->layer.scratch_per_token(ids.cols));
    for (int64_t first = 0; first < x.rows; first += chunk) {
        const int64_t count = std::min(chunk, x.rows - first);
        Plan plan(context.plans, ids.slice(first, count), num_experts());
        state_->layer.run(context.cpu, x.slice(first, count), plan.assignment(),
                          plan.gather(weights.slice(first, count)), base != nullptr ? base + first * y.cols : nullptr,
                          y.slice(first, count), watch);
    }
}

int64_t Experts::num_experts() const { return state_->layer.up.shape().experts; }

int64_t Experts::hidden_size() const { return state_->layer.up.shape().cols; }

int64_t Experts::intermediate_size() const { return state_->layer.up.shape().rows; }

std::string Experts::explain(int64_t tokens) const {
    const cpu::ExpertLayer& layer = state_->layer;
    return concat(layer.gate ? "gate: " + layer.gate->explain(tokens) + "\n" : "", "up: ", layer.up.explain(tokens),
                  "\ndown: ", layer.down.explain(tokens));
}

}  // namespace moeq
