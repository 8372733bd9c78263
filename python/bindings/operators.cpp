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
                     const Options& options) {
    return {gate,
            up,
            down,
            {to_activation(activation), to_span(gate_bias), to_span(up_bias), to_span(down_bias), weight_before_expert},
            options};
}

void run_router(const Router& router, const Input& logits, const Output& ids, const Output& weights, uintptr_t stream) {
    router(to_matrix(logits), to_matrix(ids), to_matrix(weights), on(stream));
}

void run_experts(const Experts& experts, const Input& x, const Input& ids, const Input& weights, const Output& y,
                 uintptr_t stream) {
    experts(to_matrix(x), to_matrix(ids), to_matrix(weights), to_matrix(y), on(stream));
}

/// Linear and Layer both take a matrix of integers, or none.
template <class Operator>
void run_with_ids(const Operator& op, const Input& x, const std::optional<Input>& ids, const Output& y,
                  uintptr_t stream) {
    if (ids) return op(to_matrix(x), to_matrix(*ids), to_matrix(y), on(stream));
    op(to_matrix(x), to_matrix(y), on(stream));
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
    nb::class_<Router>(module, "Router")
        .def_static("make", make_router, given, given, given, optional, given, given, given, given, given)
        .def("run", run_router, WithoutGil())
        .def("explain", &Router::explain);
    nb::class_<Experts>(module, "Experts")
        .def_static("make", make_experts, optional, given, given, given, optional, optional, optional, given, given,
                    WithoutGil())
        .def("run", run_experts, WithoutGil())
        .def("explain", &Experts::explain);
    nb::class_<Linear>(module, "Linear")
        .def(nb::init<const Operand&, const Options&>(), WithoutGil())
        .def("run", run_with_ids<Linear>, given, optional, given, given, WithoutGil())
        .def("explain", &Linear::explain);
    nb::class_<LinearGroup>(module, "LinearGroup")
        .def(nb::init<const std::vector<Operand>&, const Options&>(), WithoutGil())
        .def("run", run_group, WithoutGil())
        .def("explain", &LinearGroup::explain);
    nb::class_<Layer>(module, "Layer")
        .def_prop_ro("top_k", [](const Layer& layer) { return layer.router().config().top_k; })
        .def_prop_ro("num_experts", [](const Layer& layer) { return layer.experts().num_experts(); })
        .def_prop_ro("hidden_size", [](const Layer& layer) { return layer.experts().hidden_size(); })
        .def_prop_ro("intermediate_size", [](const Layer& layer) { return layer.experts().intermediate_size(); })
        .def("run", run_with_ids<Layer>, given, optional, given, given, WithoutGil())
        .def_prop_ro("vocabulary", &Layer::vocabulary)
        .def("route", route, given, optional, given, given, given, WithoutGil())
        .def("explain", &Layer::explain);
}

}  // namespace moeq::python
