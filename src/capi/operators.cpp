#include <utility>

#include "capi/bridge.hpp"

using namespace moeq;
using namespace moeq::capi;

moeq_status moeq_router_create(const moeq_router_config* config, const moeq_options* options, moeq_router** out) {
    return create(out, [&] {
        const auto c = widen<moeq_router_config>(&non_null(config, "config"), MOEQ_ROUTER_CONFIG_INIT, "config");
        const std::span<const float> bias = to_span(c.bias, c.bias_count, "bias");
        return Router({.top_k = c.top_k,
                       .scoring = static_cast<Scoring>(c.scoring),
                       .normalize = c.normalize != 0,
                       .bias = {bias.begin(), bias.end()},
                       .groups = c.groups,
                       .top_groups = c.top_groups,
                       .group_scoring = static_cast<GroupScoring>(c.group_scoring),
                       .scale = static_cast<float>(c.scale)},
                      to_cpp(options));
    });
}

void moeq_router_free(moeq_router* router) { delete router; }

moeq_status moeq_router_run(const moeq_router* router, moeq_const_matrix logits, moeq_matrix ids, moeq_matrix weights,
                            const moeq_call_options* call) {
    return guard([&] { non_null(router, "router").value(to_cpp(logits), to_cpp(ids), to_cpp(weights), to_cpp(call)); });
}

moeq_status moeq_experts_create(const moeq_weights* gate, const moeq_weights* up, const moeq_weights* down,
                                const moeq_experts_config* config, const moeq_options* options, moeq_experts** out) {
    return create(out, [&] {
        const auto c = widen<moeq_experts_config>(config, MOEQ_EXPERTS_CONFIG_INIT, "config");
        const auto limit = [](float value) { return value == 0 ? Activation::kNoLimit : value; };
        const auto bias = [](const float* values, const moeq_weights& weights) {
            const Shape shape = shape_of(weights);
            return std::span(values, values != nullptr ? shape.experts * shape.rows : 0);
        };
        const ExpertsConfig converted{
            .activation = {static_cast<Activation::Kind>(c.activation), c.alpha, limit(c.gate_limit), limit(c.up_limit),
                           limit(c.output_limit), c.up_offset},
            .gate_bias = bias(c.gate_bias, non_null(up, "up")),
            .up_bias = bias(c.up_bias, *up),
            .down_bias = bias(c.down_bias, non_null(down, "down")),
            .weight_before_expert = c.weight_before_expert != 0,
            .expert_map = to_span(c.expert_map, c.expert_map_count, "expert_map")};
        return Experts(gate != nullptr ? std::optional(gate->value) : std::nullopt, up->value, down->value, converted,
                       to_cpp(options));
    });
}

void moeq_experts_free(moeq_experts* experts) { delete experts; }

moeq_status moeq_experts_run(const moeq_experts* experts, moeq_const_matrix x, moeq_const_matrix ids,
                             moeq_const_matrix weights, moeq_matrix y, const moeq_call_options* call) {
    return guard(
        [&] { non_null(experts, "experts").value(to_cpp(x), to_cpp(ids), to_cpp(weights), to_cpp(y), to_cpp(call)); });
}

moeq_status moeq_experts_submit(const moeq_experts* experts, moeq_const_matrix x, moeq_const_matrix ids,
                                moeq_const_matrix weights, moeq_matrix y, const moeq_call_options* call,
                                moeq_pending** out) {
    return create(out, [&] {
        return non_null(experts, "experts")
            .value.submit(to_cpp(x), to_cpp(ids), to_cpp(weights), to_cpp(y), to_cpp(call));
    });
}

moeq_status moeq_pending_wait(const moeq_pending* pending) {
    return guard([&] { non_null(pending, "pending").value.wait(); });
}

int32_t moeq_pending_ready(const moeq_pending* pending) {
    return guard_value(1, [&] { return non_null(pending, "pending").value.ready() ? 1 : 0; });
}

void moeq_pending_free(moeq_pending* pending) { delete pending; }

moeq_status moeq_experts_cache_stats(const moeq_experts* experts, moeq_cache_stats* out) {
    return guard([&] {
        const CacheStats s = non_null(experts, "experts").value.cache_stats().value_or(CacheStats());
        non_null(out, "out") = {s.budget, s.streamed_bytes, s.held_bytes, s.hits, s.misses, s.bytes_read};
    });
}

size_t moeq_experts_explain(const moeq_experts* experts, int64_t tokens, char* text, size_t capacity) {
    return explain(experts, tokens, text, capacity);
}

moeq_status moeq_linear_create(const moeq_weights* weights, const moeq_options* options, moeq_linear** out) {
    return create(out, [&] { return Linear(non_null(weights, "weights").value, to_cpp(options)); });
}

void moeq_linear_free(moeq_linear* linear) { delete linear; }

moeq_status moeq_linear_run(const moeq_linear* linear, moeq_const_matrix x, moeq_matrix y,
                            const moeq_call_options* call) {
    return guard([&] { non_null(linear, "linear").value(to_cpp(x), to_cpp(y), to_cpp(call)); });
}

moeq_status moeq_linear_run_indexed(const moeq_linear* linear, moeq_const_matrix x, moeq_const_matrix ids,
                                    moeq_matrix y, const moeq_call_options* call) {
    return guard([&] { non_null(linear, "linear").value(to_cpp(x), to_cpp(ids), to_cpp(y), to_cpp(call)); });
}

size_t moeq_linear_explain(const moeq_linear* linear, int64_t tokens, char* text, size_t capacity) {
    return explain(linear, tokens, text, capacity);
}

moeq_status moeq_linear_group_create(const moeq_weights* const* weights, size_t count, const moeq_options* options,
                                     moeq_linear_group** out) {
    return create(out, [&] {
        std::vector<Operand> operands;
        for (const moeq_weights* one : to_span(weights, count, "weights")) {
            operands.push_back(non_null(one, "an entry of weights").value);
        }
        return LinearGroup(operands, to_cpp(options));
    });
}

void moeq_linear_group_free(moeq_linear_group* group) { delete group; }

moeq_status moeq_linear_group_run(const moeq_linear_group* group, moeq_const_matrix x, const moeq_matrix* y,
                                  size_t count, const moeq_call_options* call) {
    return guard([&] {
        // Kept so that a warm call allocates nothing; taken out meanwhile, as a host's executor may call in again.
        thread_local std::vector<Matrix> spare;
        std::vector<Matrix> outputs = std::exchange(spare, {});
        outputs.clear();
        for (const moeq_matrix& one : to_span(y, count, "y")) outputs.push_back(to_cpp(one));
        non_null(group, "group").value(to_cpp(x), outputs, to_cpp(call));
        spare = std::move(outputs);
    });
}

size_t moeq_linear_group_explain(const moeq_linear_group* group, int64_t tokens, char* text, size_t capacity) {
    return explain(group, tokens, text, capacity);
}
