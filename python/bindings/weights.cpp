#include <cstring>

#include "bindings.hpp"
#include "formats/row_layout.hpp"
#include "formats/side_scales.hpp"
#include "support/names.hpp"

namespace moeq::python {
namespace {

using Dimensions = std::tuple<int64_t, int64_t, int64_t>;
using Pair = std::pair<int64_t, int64_t>;
template <class T>
using Optional = std::optional<Flat<const T>>;
template <class T>
using View = nb::ndarray<nb::numpy, const T>;

Dimensions to_tuple(const Shape& shape) { return {shape.experts, shape.rows, shape.cols}; }

/// A view of the arrays, which it keeps alive. They need no GIL to be let go: nanobind takes it.
Weights make_weights(std::string_view format, const Dimensions& shape, const std::vector<Flat<const uint8_t>>& buffers,
                     int64_t expert_stride, std::string_view layout, const Optional<uint8_t>& scales, int scale_type,
                     Pair block, const Optional<float>& expert_scales, const Optional<uint8_t>& zero_points,
                     const Optional<int32_t>& group_index, const Optional<float>& input_scales,
                     const Optional<uint8_t>& biases, int64_t hadamard_block) {
    constexpr Named<Layout> kLayouts[] = {{"rows", Layout::rows}, {"columns", Layout::columns}, {"awq", Layout::awq}};
    const auto [experts, rows, cols] = shape;
    auto arrays = std::tuple(buffers, scales, expert_scales, zero_points, group_index, input_scales, biases);
    Weights weights{.format = format,
                    .shape = {experts, rows, cols},
                    .expert_stride = expert_stride,
                    .layout = find_named(kLayouts, layout, "layout").value,
                    .scales = {static_cast<ScaleType>(scale_type), std::as_bytes(to_span(scales))},
                    .block = {block.first, block.second},
                    .expert_scales = to_span(expert_scales),
                    .zero_points = to_span(zero_points),
                    .group_index = to_span(group_index),
                    .owner = std::make_shared<decltype(arrays)>(std::move(arrays)),
                    .input_scales = to_span(input_scales),
                    .biases = std::as_bytes(to_span(biases)),
                    .hadamard_block = hadamard_block};
    for (const auto& buffer : buffers) weights.expert_data.push_back(std::as_bytes(to_span(buffer)));
    if (buffers.size() == 1) weights.data = std::exchange(weights.expert_data, {})[0];
    weights.validate();
    return weights;
}

/// [experts, rows, bytes], if they are one buffer of rows.
std::optional<View<uint8_t>> view_rows(const Weights& weights) {
    if (!weights.expert_data.empty() || weights.layout != Layout::rows) return std::nullopt;
    const RowLayout layout(weights);
    const size_t shape[] = {static_cast<size_t>(weights.shape.experts), static_cast<size_t>(weights.shape.rows),
                            static_cast<size_t>(layout.row_bytes)};
    const int64_t strides[] = {layout.expert_stride, layout.row_stride, 1};
    return View<uint8_t>(weights.data.data(), 3, shape, nb::find(weights), strides);
}

void copy_scales(const Weights& weights, const Flat<uint8_t>& out) {
    const ScaleGrid grid(weights);
    const int64_t size = size_of(weights.scales.type);
    require(std::ssize(to_span(out)) == grid.shape.experts * grid.shape.rows * grid.shape.cols * size,
            "out has the wrong size");
    uint8_t* to = out.data();
    for (int64_t row = 0; row < grid.shape.experts * grid.shape.rows; ++row) {
        for (int64_t col = 0; col < grid.shape.cols; ++col, to += size) {
            std::memcpy(to, grid.at(row / grid.shape.rows, row % grid.shape.rows, col), size);
        }
    }
}

/// A getter for a span or a vector, which shows it as a flat array, or None if it is empty.
template <class Owner, class Elements>
auto flat(Elements Owner::* member) {
    return [member](const Owner& owner) -> std::optional<View<typename Elements::value_type>> {
        const Elements& elements = owner.*member;
        if (elements.empty()) return std::nullopt;
        return View<typename Elements::value_type>(elements.data(), {elements.size()}, nb::find(owner));
    };
}

void bind_quantizers(nb::module_& module) {
    module.def(
        "quantize",
        [](const Input& values, std::string_view format, int64_t experts, const Optional<float>& importance, Pair block,
           const Context& context) {
            return quantize(to_matrix(values), format, experts,
                            {to_span(importance), {block.first, block.second}, context});
        },
        nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), WithoutGil());
    module.def(
        "quantize_activations",
        [](const Input& x, std::string_view precision, const Context& context) {
            return quantize_activations(to_matrix(x), parse_precision(precision), context);
        },
        WithoutGil());
    using Activations = QuantizedActivations;
    nb::class_<Activations>(module, "QuantizedActivations")
        .def_prop_ro("scale_type", [](const Activations& q) { return static_cast<int>(q.scale_type); })
        .def("codes", flat(&Activations::codes))
        .def("scales", flat(&Activations::scales))
        .def("sums", flat(&Activations::sums))
        .def("row_scales", flat(&Activations::row_scales))
        .def("values", flat(&Activations::values));
}

}  // namespace

void bind_weights(nb::module_& module) {
    const nb::arg given;
    const auto optional = nb::arg().none();
    nb::class_<PackedWeights>(module, "PackedWeights")
        .def_prop_ro("nbytes", &PackedWeights::bytes)
        .def(
            "dequantize",
            [](const PackedWeights& packed, int64_t expert, const Output& out, uintptr_t stream) {
                packed.dequantize(expert, to_matrix(out), on(stream).stream);
            },
            WithoutGil())
        .def(
            "unpack",
            [](const PackedWeights& packed, int64_t expert, const Flat<uint8_t>& out) {
                packed.unpack(expert, std::as_writable_bytes(to_span(out)));
            },
            WithoutGil());
    nb::class_<Weights>(module, "Weights")
        .def_static("make", make_weights, given, given, given, given, given, optional, given, given, optional, optional,
                    optional, optional, optional, given)
        .def_prop_ro("format", [](const Weights& weights) { return weights.format.name(); })
        .def_prop_ro("shape", [](const Weights& weights) { return to_tuple(weights.shape); })
        .def_prop_ro("row_bytes", [](const Weights& weights) { return weights.format.row_bytes(weights.shape.cols); })
        .def_prop_ro("block",
                     [](const Weights& weights) { return Pair(scale_block(weights).rows, scale_block(weights).cols); })
        .def_prop_ro("scale_shape", [](const Weights& weights) { return to_tuple(scale_shape(weights)); })
        .def_prop_ro("scale_type", [](const Weights& weights) { return static_cast<int>(weights.scales.type); })
        .def("view_rows", view_rows)
        .def(
            "copy_rows",
            [](const Weights& weights, int64_t expert, const Flat<uint8_t>& out) {
                weights.copy_rows(expert, std::as_writable_bytes(to_span(out)));
            },
            WithoutGil())
        .def("copy_scales", copy_scales, WithoutGil())
        .def("expert_scales", flat(&Weights::expert_scales))
        .def("zero_points", flat(&Weights::zero_points))
        .def("input_scales", flat(&Weights::input_scales))
        .def("biases",
             [](const Weights& weights) {
                 return View<uint8_t>(weights.biases.data(), {weights.biases.size()}, nb::find(weights));
             })
        .def_ro("hadamard_block", &Weights::hadamard_block)
        .def("group_index", flat(&Weights::group_index))
        .def(
            "dequantize", [](const Weights& weights, const Flat<float>& out) { weights.dequantize(to_span(out)); },
            WithoutGil())
        .def("select", [](const Weights& weights,
                          const Flat<const int32_t>& experts) { return weights.select(to_span(experts)); })
        .def(
            "pack",
            [](const Weights& weights, const Context& context, bool widen) {
                return weights.pack(context, {.widen = widen});
            },
            WithoutGil());
    bind_quantizers(module);
}

}  // namespace moeq::python
