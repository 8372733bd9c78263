#include "bindings.hpp"

namespace moeq::python {
namespace {

using Floats = std::optional<Flat<const float>>;
/// The kind's name, alpha, the three limits and up_offset.
using ActivationFields = std::tuple<std::string, float, float, float, float, float>;

Activation to_activation(const std::variant<std::string, ActivationFields>& given) {
    if (const auto* name = std::get_if<std::string>(&given)) return Activation::named(*name);
    const auto& [kind, alpha, gate_limit, up_limit, output_limit, up_offset] = std::get<ActivationFields>(given);
    return {Activation::parse_kind(kind), alpha, gate_limit, up_limit, output_limit, up_offset};
}

Router make_router(int top_k, std::string_view scoring, bool normalize, const Floats& bias, int groups, int top_groups,
                   std::string_view group_scoring, float scale, const Options& options) {
    const std::span<const float> values = to_span(bias);
    return Router({top_k, parse_scoring(scoring), normalize, std::vector(values.begin(), values.end()), groups,
                   top_groups, parse_group_scoring(group_scoring), scale},
                  options);
}

Experts make_experts(const std::optional<Operand>& gate, const Operand& up, const Operand& down,
                     const std::variant<std::string, ActivationFields>& activation, const Floats& gate_bias,
                     const Floats& up_bias, const Floats& down_bias, bool weight_before_expert,
                     const std::optional<Flat<const int32_t>>& expert_map, const Options& options) {
    return {gate,
            up,
            down,
            {to_activation(activation), to_span(gate_bias), to_span(up_bias), to_span(down_bias), weight_before_expert,
             to_span(expert_map)},
            options};
}

void run_router(const Router& router, const Input& logits, const Output& ids, const Output& weights, uintptr_t stream) {
    router(to_matrix(logits), to_matrix(ids), to_matrix(weights), on(stream));
}

using Mask = std::optional<Flat<const uint8_t>>;

CallOptions masked(uintptr_t stream, const Mask& mask) { return {.stream = on(stream).stream, .mask = to_span(mask)}; }

/// The arrays are let go after the call, since it is destroyed first, and that waits.
struct Submitted {
    nb::object arrays;
    Pending call;
};

void run_experts(const Experts& experts, const Input& x, const Input& ids, const Input& weights, const Output& y,
                 uintptr_t stream, const Mask& mask) {
    experts(to_matrix(x), to_matrix(ids), to_matrix(weights), to_matrix(y), masked(stream, mask));
}

Submitted submit_experts(const Experts& experts, nb::object arrays, const Input& x, const Input& ids,
                         const Input& weights, const Output& y, uintptr_t stream, const Mask& mask) {
    return {std::move(arrays),
            experts.submit(to_matrix(x), to_matrix(ids), to_matrix(weights), to_matrix(y), masked(stream, mask))};
}

void run_linear(const Linear& linear, const Input& x, const std::optional<Input>& ids, const Output& y,
                uintptr_t stream) {
    if (ids) return linear(to_matrix(x), to_matrix(*ids), to_matrix(y), on(stream));
    linear(to_matrix(x), to_matrix(y), on(stream));
}

void run_layer(const Layer& layer, const Input& x, const std::optional<Input>& token_ids, const Output& y,
               uintptr_t stream, const Mask& mask) {
    if (token_ids) return layer(to_matrix(x), to_matrix(*token_ids), to_matrix(y), masked(stream, mask));
    layer(to_matrix(x), to_matrix(y), masked(stream, mask));
}

Submitted submit_layer(const Layer& layer, nb::object arrays, const Input& x, const std::optional<Input>& token_ids,
                       const Output& y, uintptr_t stream, const Mask& mask) {
    return {std::move(arrays),
            token_ids ? layer.submit(to_matrix(x), to_matrix(*token_ids), to_matrix(y), masked(stream, mask))
                      : layer.submit(to_matrix(x), to_matrix(y), masked(stream, mask))};
}

/// Each part has the six buffers of ExportBuffers, in order. The results keep them alive.
auto export_expert(const Experts& experts, int64_t id, int64_t parts,
                   const std::vector<std::pair<int64_t, int64_t>>& ranges,
                   const std::vector<std::vector<Flat<uint8_t>>>& buffers) {
    ExportOptions options{.parts = parts};
    for (const auto& [first, end] : ranges) options.ranges.push_back({first, end});
    for (const auto& six : buffers) {
        const auto bytes = [&](int i) { return std::as_writable_bytes(to_span(six.at(i))); };
        options.buffers.push_back({bytes(0), bytes(1), bytes(2), bytes(3), bytes(4), bytes(5)});
    }
    std::vector<std::tuple<std::optional<Weights>, Weights, Weights>> results;
    for (ExpertPart& part : experts.export_expert(id, options)) {
        if (!buffers.empty()) {
            auto both = std::pair(part.up.owner, buffers[results.size()]);
            part.up.owner = part.down.owner = std::make_shared<decltype(both)>(std::move(both));
            if (part.gate) part.gate->owner = part.up.owner;
        }
        results.emplace_back(part.gate, part.up, part.down);
    }
    return results;
}

void run_group(const LinearGroup& group, const Input& x, const std::vector<Output>& y, uintptr_t stream) {
    std::vector<Matrix> outputs(y.size());
    for (size_t i = 0; i < y.size(); ++i) outputs[i] = to_matrix(y[i]);
    group(to_matrix(x), outputs, on(stream));
}

void route(const Layer& layer, const Input& x, const std::optional<Input>& token_ids, const Output& ids,
           const Output& weights, uintptr_t stream) {
    if (token_ids)
        return layer.route(to_matrix(x), to_matrix(*token_ids), to_matrix(ids), to_matrix(weights), on(stream));
    layer.route(to_matrix(x), to_matrix(ids), to_matrix(weights), on(stream));
}

}  // namespace

void bind_operators(nb::module_& module) {
    const nb::arg given;
    const auto optional = nb::arg().none();
    nb::class_<Submitted>(module, "Pending")
        .def("ready", [](const Submitted& submitted) { return submitted.call.ready(); })
        .def("wait", [](const Submitted& submitted) { submitted.call.wait(); }, WithoutGil());
    nb::class_<Router>(module, "Router")
        .def_static("make", make_router, given, given, given, optional, given, given, given, given, given)
        .def("run", run_router, WithoutGil())
        .def("explain", &Router::explain);
    nb::class_<Experts>(module, "Experts")
        .def_static("make", make_experts, optional, given, given, given, optional, optional, optional, given, optional,
                    given, WithoutGil())
        .def_prop_ro("num_experts", &Experts::num_experts)
        .def_prop_ro("hidden_size", &Experts::hidden_size)
        .def_prop_ro("intermediate_size", &Experts::intermediate_size)
        .def("run", run_experts, given, given, given, given, given, optional, WithoutGil())
        .def("submit", submit_experts, given, given, given, given, given, given, optional)
        .def("cache_stats", [](const Experts& experts) { return numbers_of(experts.cache_stats()); })
        .def("export", export_expert, WithoutGil())
        .def("explain", &Experts::explain);
    nb::class_<Linear>(module, "Linear")
        .def(nb::init<const Operand&, const Options&>(), WithoutGil())
        .def("run", run_linear, given, optional, given, given, WithoutGil())
        .def("explain", &Linear::explain);
    nb::class_<LinearGroup>(module, "LinearGroup")
        .def(nb::init<const std::vector<Operand>&, const Options&>(), WithoutGil())
        .def("run", run_group, WithoutGil())
        .def("explain", &LinearGroup::explain);
    nb::class_<Layer>(module, "Layer")
        .def_prop_ro("top_k", [](const Layer& layer) { return layer.router().config().top_k; })
        .def("experts", &Layer::experts, nb::rv_policy::copy)
        .def("run", run_layer, given, optional, given, given, optional, WithoutGil())
        .def("submit", submit_layer, given, given, optional, given, given, optional)
        .def_prop_ro("hidden_size", &Layer::hidden_size)
        .def_prop_ro("vocabulary", &Layer::vocabulary)
        .def("route", route, given, optional, given, given, given, WithoutGil())
        .def("explain", &Layer::explain);
}

}  // namespace moeq::python
