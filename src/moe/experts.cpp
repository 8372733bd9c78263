#include "moeq/experts.hpp"

#include <cmath>

#include "cpu/experts.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/export.hpp"
#include "moe/plan.hpp"
#include "moe/staging.hpp"
#include "moe/waves.hpp"
#include "stream/loan.hpp"
#include "support/chunks.hpp"

namespace moeq {
namespace {

void check_activation(const Activation& a) {
    require(a.kind >= Activation::Kind::silu && a.kind <= Activation::Kind::situ, "activation kind ",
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

void run_on_cpu(Context::State& context, const cpu::ExpertLayer& layer, const ExpertMap& map, const float* base,
                const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights, const Matrix& y,
                std::span<const uint8_t> mask, Stopwatch watch) {
    const int64_t chunk = chunk_tokens(x.rows, layer.scratch_per_token(ids.cols));
    for_each_chunk(x.rows, chunk, [&](int64_t first, int64_t count) {
        Plan plan(context.plans, ids.slice(first, count), map, mask);
        layer.run(context.cpu, x.slice(first, count), plan.assignment(), plan.gather(weights.slice(first, count)),
                  base != nullptr ? base + first * y.cols : nullptr, y.slice(first, count), watch);
    });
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
    ExpertMap map;
    /// A layer that shares a GPU's budget has both.
    std::optional<cpu::ExpertLayer> on_cpu = {};
    std::unique_ptr<const gpu::Experts> on_gpu = {};
    std::shared_ptr<void> table_on_gpu = {};

    /// Of one of its banks that streams, or null.
    stream::Stock* stock() const {
        if (!on_cpu) return nullptr;
        const Bank* banks[] = {&on_cpu->up.bank(), &on_cpu->down.bank(),
                               &(on_cpu->gate ? *on_cpu->gate : on_cpu->up).bank()};
        const auto* found = std::ranges::find_if(banks, [](const Bank* bank) { return bank->stock != nullptr; });
        return found != std::end(banks) ? (*found)->stock.get() : nullptr;
    }

    void check(const Staging& staging, const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights,
               const Matrix& y, const CallOptions& call) const {
        check_floats("x", x, kAny, shape.cols);
        check_integers("ids", ids, x.rows, kAny);
        check_floats("weights", weights, x.rows, ids.cols);
        check_floats("out", y, x.rows, shape.cols);
        check_overlap("out", y, "x", x);
        check_overlap("out", y, "ids", ids);
        check_overlap("out", y, "weights", weights);
        check_slot_count(ids);
        map.check_mask(call.mask);
        if (staging.on_host("ids", ids)) check_ids(ids, map.ids());
    }

    /// The ids of a call, after the map and the mask. `masked` must last until the staging has finished.
    ConstMatrix ids_on_gpu(Staging& staging, const ConstMatrix& ids, const CallOptions& call,
                           std::vector<int32_t>& masked) const {
        if ((call.mask.empty() && map.table().empty()) || ids.rows == 0 || ids.cols == 0) return ids;
        if (!context.state().gpu) {
            masked = map.apply(ids, call.mask);
            return {masked.data(), ids.rows, ids.cols};
        }
        ConstMatrix table(table_on_gpu.get(), DType::i32, 1, map.ids());
        if (!call.mask.empty()) {
            masked.resize(map.ids());
            map.write_masked(call.mask, masked.data());
            table = staging.input("mask", {masked.data(), 1, map.ids()});
        }
        const Matrix mapped = staging.borrow_like({nullptr, DType::i32, ids.rows, ids.cols});
        context.state().gpu->map_ids(table, ids, mapped, call.stream);
        return mapped;
    }
};

Experts::Experts(const std::optional<Operand>& gate, const Operand& up, const Operand& down,
                 const ExpertsConfig& config, const Options& options) {
    // Everything is checked before anything is packed.
    const Shape up_shape = checked_shape("up", up);
    const Shape gate_shape = gate ? checked_shape("gate", *gate) : up_shape;
    check_experts(gate ? &gate_shape : nullptr, up_shape, checked_shape("down", down), config);
    check_options(options);
    const auto is_view = [](const Operand& operand) { return std::holds_alternative<Weights>(operand); };
    const bool all_views = (!gate || is_view(*gate)) && is_view(up) && is_view(down);
    const auto state =
        std::make_shared<State>(State{options.context, up_shape, {config.expert_map, up_shape.experts, all_views}});

    const std::span<const int32_t> kept = state->map.kept();
    const auto bank = [&](const Operand& operand) {
        return kept.empty() ? make_bank(operand, options) : make_bank(std::get<Weights>(operand).select(kept), options);
    };
    ExpertsConfig held = config;
    std::vector<std::vector<float>> biases;
    for (std::span<const float>* bias : {&held.gate_bias, &held.up_bias, &held.down_bias}) {
        if (!kept.empty()) *bias = biases.emplace_back(select_experts(*bias, up_shape.experts, kept));
    }
    gpu::ExpertsSource source{gate ? bank(*gate) : nullptr, bank(up), bank(down), held, options, {}};
    gpu::Multiplier* multiplier = options.context.state().multiplier.get();
    gpu::Device* gpu = options.context.state().gpu.get();
    // A single expert gets every token, so it has no need to compete for the budget.
    if (multiplier == nullptr || (gpu != nullptr && gpu->placement() != nullptr && up_shape.experts > 1)) {
        source.on_cpu = [&context = options.context.state(), &layer = state->on_cpu.emplace(make_cpu_layer(source))](
                            const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights, const Matrix& y) {
            run_on_cpu(context, layer, ExpertMap(layer.up.shape().experts), nullptr, x, ids, weights, y, {},
                       Stopwatch(nullptr));
        };
    }
    if (multiplier != nullptr) state->on_gpu = multiplier->make_experts(source);
    if (gpu != nullptr) state->table_on_gpu = gpu->upload(std::as_bytes(state->map.table()));
    state_ = state;
}

void Experts::operator()(ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y, const CallOptions& call) const {
    add_to(nullptr, x, ids, weights, y, call);
}

void Experts::add_to(const float* base, ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y,
                     const CallOptions& call) const {
    Stopwatch watch(call.times);
    Staging staging(state_->context.state().gpu.get(), call);
    state_->check(staging, x, ids, weights, y, call);
    if (state_->on_gpu) {
        std::vector<int32_t> masked;
        state_->on_gpu->run({base, y.rows, y.cols}, staging.input("x", x),
                            state_->ids_on_gpu(staging, staging.input("ids", ids, {&y, 1}), call, masked),
                            staging.input("weights", weights, {&y, 1}), staging.output("out", y), call);
        staging.finish();
    } else if (const auto& layer = state_->on_cpu; layer && streams()) {
        const std::vector<int32_t> experts = state_->map.apply(ids, call.mask);
        run_in_waves(state_->context.state(), *layer, base, x, {experts.data(), ids.rows, ids.cols}, weights, y, watch);
    } else if (layer) {
        run_on_cpu(state_->context.state(), *layer, state_->map, base, x, ids, weights, y, call.mask, watch);
    }
}

Pending Experts::submit(ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y, const CallOptions& call) const {
    Context::State& context = state_->context.state();
    state_->check(Staging(context.gpu.get(), call), x, ids, weights, y, call);
    return context.submit(call, [=, *this](const CallOptions& own) { (*this)(x, ids, weights, y, own); });
}

void Experts::check_mask(std::span<const uint8_t> mask) const { state_->map.check_mask(mask); }

std::vector<ExpertPart> Experts::export_expert(int64_t id, const ExportOptions& options) const {
    require(id >= 0 && id < num_experts(), "expert ", id, " is not among the ", num_experts());
    const std::optional<cpu::ExpertLayer>& layer = state_->on_cpu;
    if (!layer) fail(Status::unsupported, "these experts are on a GPU, and export reads the host's copy");
    const Bank *gate = layer->gate ? &layer->gate->bank() : nullptr, &up = layer->up.bank(), &down = layer->down.bank();
    std::vector<ExpertPart> parts;
    stream::with_expert({gate, &up, &down}, state_->map[id], [&] {
        parts = export_parts(state_->context.state().cpu, gate, up, down, state_->map[id], options);
    });
    return parts;
}

bool Experts::streams() const { return state_->stock() != nullptr; }

std::optional<CacheStats> Experts::cache_stats() const {
    return streams() ? std::optional(state_->stock()->cache().stats()) : std::nullopt;
}

int64_t Experts::num_experts() const { return state_->map.ids(); }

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
