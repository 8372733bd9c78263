#include "bindings.hpp"
#include "formats/block_scales.hpp"

namespace moeq::python {
namespace {

using Dimensions = std::tuple<int64_t, int64_t, int64_t>;

Dimensions to_tuple(const Shape& shape) { return {shape.experts, shape.rows, shape.cols}; }

void bind_errors(nb::module_& module) {
    const auto define = [&](const char* name, const char* doc) {
        // Never freed, since the translator may run until the interpreter ends.
        PyObject* type =
            PyErr_NewExceptionWithDoc((std::string("moeq.") + name).c_str(), doc, PyExc_ValueError, nullptr);
        module.attr(name) = nb::borrow(type);
        return type;
    };
    static PyObject* const bad_file = define("FileFormatError", "A file is damaged, or of another kind.");
    static PyObject* const unsupported = define("UnsupportedError", "This build or machine cannot do that.");
    nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
        try {
            std::rethrow_exception(thrown);
        } catch (const Error& error) {
            const nb::object message =
                nb::steal(PyUnicode_DecodeUTF8(error.what(), std::ssize(std::string_view(error.what())), "replace"));
            switch (error.status()) {
                case Status::invalid_argument: return PyErr_SetObject(PyExc_ValueError, message.ptr());
                case Status::bad_file: return PyErr_SetObject(bad_file, message.ptr());
                case Status::unsupported: return PyErr_SetObject(unsupported, message.ptr());
                case Status::out_of_memory: return PyErr_SetObject(PyExc_MemoryError, message.ptr());
                case Status::io:
                    return PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.system_error(), message).ptr());
            }
        }
    });
}

void bind_context(nb::module_& module) {
    nb::class_<Context>(module, "Context")
        .def_static("make",
                    [](bool shared, int threads, const std::string& device, int partitions, const std::string& isa) {
                        const ContextOptions options{threads, device, partitions, isa};
                        return shared ? Context::shared(options) : Context(options);
                    })
        .def_prop_ro("threads", &Context::threads)
        .def_prop_ro("partitions", &Context::partitions)
        .def_prop_ro("device", &Context::device)
        .def_prop_ro("isa", &Context::isa)
        .def_prop_ro("scratch_bytes", &Context::scratch_bytes);
    nb::class_<Options>(module, "Options")
        .def_static("make", [](const Context& context, std::string_view precision, std::string_view kernel,
                               bool batch_invariant, bool repack) {
            return Options{context, parse_precision(precision), parse_kernel(kernel), batch_invariant, repack};
        });
}

/// A view of the arrays, which it keeps alive. They need no GIL to be let go: nanobind takes it.
Weights make_weights(std::string_view format, const Dimensions& shape, const std::vector<Flat<const uint8_t>>& buffers,
                     int64_t expert_stride, const std::optional<Flat<const float>>& scales,
                     std::pair<int64_t, int64_t> block, const std::optional<Flat<const uint8_t>>& zero_points,
                     const std::optional<Flat<const int32_t>>& group_index) {
    const auto [experts, rows, cols] = shape;
    auto arrays = std::tuple(buffers, scales, zero_points, group_index);
    Weights weights{.format = format,
                    .shape = {experts, rows, cols},
                    .expert_stride = expert_stride,
                    .scales = to_span(scales),
                    .block = {block.first, block.second},
                    .zero_points = std::as_bytes(to_span(zero_points)),
                    .group_index = to_span(group_index),
                    .owner = std::make_shared<decltype(arrays)>(std::move(arrays))};
    for (const auto& buffer : buffers) weights.expert_data.push_back(std::as_bytes(to_span(buffer)));
    if (buffers.size() == 1) weights.data = std::exchange(weights.expert_data, {})[0];
    weights.validate();
    return weights;
}

/// Each buffer as [experts, rows, bytes].
std::vector<nb::ndarray<nb::numpy, const uint8_t>> buffers_of(const Weights& weights) {
    const bool apart = !weights.expert_data.empty();
    const int64_t row_bytes = weights.format.row_bytes(weights.shape.cols);
    const int64_t stride = weights.expert_stride != 0 ? weights.expert_stride : weights.shape.rows * row_bytes;
    const size_t shape[] = {static_cast<size_t>(apart ? 1 : weights.shape.experts),
                            static_cast<size_t>(weights.shape.rows), static_cast<size_t>(row_bytes)};
    const int64_t strides[] = {stride, row_bytes, 1};
    std::vector<nb::ndarray<nb::numpy, const uint8_t>> arrays;
    for (const auto bytes : apart ? weights.expert_data : std::vector{weights.data}) {
        arrays.emplace_back(bytes.data(), 3, shape, nb::find(weights), strides);
    }
    return arrays;
}

void bind_weights(nb::module_& module) {
    nb::class_<PackedWeights>(module, "PackedWeights")
        .def_prop_ro("nbytes", &PackedWeights::bytes)
        .def(
            "unpack",
            [](const PackedWeights& packed, int64_t expert, const Flat<uint8_t>& out) {
                packed.unpack(expert, std::as_writable_bytes(to_span(out)));
            },
            WithoutGil());
    nb::class_<Weights>(module, "Weights")
        .def_static("make", make_weights, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
                    nb::arg().none(), nb::arg().none())
        .def_prop_ro("format", [](const Weights& weights) { return weights.format.name(); })
        .def_prop_ro("shape", [](const Weights& weights) { return to_tuple(weights.shape); })
        .def_prop_ro("row_bytes", [](const Weights& weights) { return weights.format.row_bytes(weights.shape.cols); })
        .def_prop_ro("scale_shape", [](const Weights& weights) { return to_tuple(scale_shape(weights)); })
        .def("buffers", buffers_of)
        .def(
            "dequantize", [](const Weights& weights, const Flat<float>& out) { weights.dequantize(to_span(out)); },
            WithoutGil())
        .def(
            "pack", [](const Weights& weights, const Context& context) { return weights.pack(context); }, WithoutGil());
}

void bind_checkpoint(nb::module_& module) {
    nb::class_<Checkpoint>(module, "Checkpoint")
        .def(nb::init<const std::filesystem::path&>(), WithoutGil())
        .def_prop_ro("architecture", &Checkpoint::architecture)
        .def_prop_ro("files", &Checkpoint::files)
        .def_prop_ro("moe_layers", &Checkpoint::moe_layers)
        .def("weights",
             [](const Checkpoint& model, int layer) {
                 const LayerWeights weights = model.weights(layer);
                 return std::tuple(weights.router, weights.gate, weights.up, weights.down);
             })
        .def("layer", &Checkpoint::layer, WithoutGil());
}

}  // namespace
}  // namespace moeq::python

NB_MODULE(_core, module) {
    using namespace moeq;
    module.def("version", version);
    module.def("isas", isas);
    module.def("formats", [] {
        std::vector<std::string> names;
        for (const Format format : formats()) names.emplace_back(format.name());
        return names;
    });
    module.def("format_name", [](std::string_view format) { return Format(format).name(); });
    module.def("block_bytes", [](std::string_view format) { return Format(format).block_bytes(); });
    module.def("supports", [](std::string_view format, std::string_view device) { return supports(format, device); });
    python::bind_errors(module);
    python::bind_arrays(module);
    python::bind_context(module);
    python::bind_weights(module);
    python::bind_operators(module);
    python::bind_checkpoint(module);
}
