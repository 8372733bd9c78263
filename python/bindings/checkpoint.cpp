#include "bindings.hpp"
#include "checkpoint/gguf_file.hpp"
#include "checkpoint/ledger.hpp"
#include "moe/arguments.hpp"

namespace moeq::python {
namespace {

/// The router; the routed and the shared matrices; the routed experts' activation, biases and order of weighing; top-k.
auto layer_weights(const Checkpoint& model, int layer) {
    const LayerWeights weights = model.weights(layer);
    const auto matrices = [](const auto& expert) { return std::tuple(expert.gate, expert.up, expert.down); };
    const auto copy = [](std::span<const float> bias) {
        const auto* values = new std::vector(bias.begin(), bias.end());
        const nb::capsule owner(values, [](void* kept) noexcept { delete static_cast<std::vector<float>*>(kept); });
        return nb::ndarray<nb::numpy, const float>(values->data(), {values->size()}, owner);
    };
    const ExpertsConfig& config = weights.experts;
    const Activation& a = config.activation;
    return std::tuple(weights.router.data.empty() ? std::nullopt : std::optional(weights.router), matrices(weights),
                      weights.shared ? std::optional(matrices(*weights.shared)) : std::nullopt,
                      std::tuple(kind_name(a), a.alpha, a.gate_limit, a.up_limit, a.output_limit, a.up_offset),
                      std::tuple(copy(config.gate_bias), copy(config.up_bias), copy(config.down_bias)),
                      config.weight_before_expert, weights.routing.top_k);
}

/// Numbers, and text as bytes. Arrays are None.
nb::dict gguf_keys(const std::filesystem::path& path) {
    const gguf::File file(path);
    nb::dict keys;
    for (const auto& [name, value] : file.metadata()) {
        nb::object own = nb::none();
        if (const auto* whole = std::get_if<int64_t>(&value)) own = nb::int_(*whole);
        if (const auto* real = std::get_if<double>(&value)) own = nb::float_(*real);
        if (const auto* text = std::get_if<std::string_view>(&value)) own = nb::bytes(text->data(), text->size());
        keys[printable(name).c_str()] = own;
    }
    return keys;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
    module.def("gguf_keys", gguf_keys);
    module.def("is_harmless_tensor", is_harmless_tensor);
    module.def("is_harmless_if_zero", is_harmless_if_zero);
    module.def("stands_beside_matrix", stands_beside_matrix);
    nb::class_<Checkpoint>(module, "Checkpoint")
        .def(
            "__init__",
            [](Checkpoint* self, const std::filesystem::path& path, bool experts_only) {
                new (self) Checkpoint(path, experts_only ? Checkpoint::Scope::experts : Checkpoint::Scope::layers);
            },
            WithoutGil())
        .def_prop_ro("knows_family", &Checkpoint::knows_family)
        .def_prop_ro("layer_prefix", &Checkpoint::layer_prefix)
        .def_prop_ro("architecture", &Checkpoint::architecture)
        .def_prop_ro("files", &Checkpoint::files)
        .def_prop_ro("moe_layers", &Checkpoint::moe_layers)
        .def_prop_ro("tensor_names", &Checkpoint::tensor_names)
        .def("tensor", &Checkpoint::tensor)
        .def("file_of", &Checkpoint::file_of)
        .def("release", &Checkpoint::release)
        .def("weights", layer_weights)
        .def(
            "pack",
            [](const Checkpoint& model, int layer, const std::vector<Weights>& views, const Options& options) {
                return model.pack(layer, views, options.context);
            },
            WithoutGil())
        .def("layer", &Checkpoint::layer, WithoutGil());
}

}  // namespace moeq::python
