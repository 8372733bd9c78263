#include "capi/bridge.hpp"

using namespace moeq;
using namespace moeq::capi;

namespace {

template <class Kind>
const Kind& as_kind(const moeq_weights* weights, const char* complaint) {
    const Kind* kind = std::get_if<Kind>(&non_null(weights, "weights").value);
    if (kind == nullptr) fail(Status::invalid_argument, complaint);
    return *kind;
}

std::span<const std::byte> to_bytes(const void* data, size_t bytes, const char* name) {
    return to_span(static_cast<const std::byte*>(data), bytes, name);
}

}  // namespace

void capi::describe(const Weights& weights, moeq_weights_desc& desc) {
    require(weights.expert_data.empty(), "weights have a buffer for each expert");
    const auto first = [](auto values) { return values.empty() ? nullptr : values.data(); };
    const moeq_weights_desc whole{.size = widen<moeq_weights_desc>(&desc, MOEQ_WEIGHTS_DESC_INIT, "desc").size,
                                  .format = weights.format.name(),
                                  .shape = {weights.shape.experts, weights.shape.rows, weights.shape.cols},
                                  .data = weights.data.data(),
                                  .data_bytes = weights.data.size(),
                                  .expert_stride = weights.expert_stride,
                                  .expert_data = nullptr,
                                  .scales = first(weights.scales.data),
                                  .scale_count = weights.scales.data.size() / size_of(weights.scales.type),
                                  .block_rows = weights.block.rows,
                                  .block_cols = weights.block.cols,
                                  .zero_points = first(weights.zero_points),
                                  .zero_point_count = weights.zero_points.size(),
                                  .group_index = first(weights.group_index),
                                  .group_index_count = weights.group_index.size(),
                                  .scale_type = static_cast<moeq_scale_type>(weights.scales.type),
                                  .layout = static_cast<moeq_layout>(weights.layout),
                                  .row_stride = weights.row_stride,
                                  .col_stride = weights.col_stride,
                                  .expert_scales = first(weights.expert_scales),
                                  .input_scales = first(weights.input_scales),
                                  .input_scale_count = weights.input_scales.size(),
                                  .biases = first(weights.biases),
                                  .hadamard_block = weights.hadamard_block};
    const auto check_room = [&](bool has, size_t offset, const char* name) {
        if (has && whole.size <= offset)
            fail(Status::unsupported, "these weights have ", name, ", and desc is from an older moeq.h");
    };
    check_room(!weights.input_scales.empty(), offsetof(moeq_weights_desc, input_scale_count), "input_scales");
    check_room(!weights.biases.empty(), offsetof(moeq_weights_desc, biases), "biases");
    check_room(weights.hadamard_block != 0, offsetof(moeq_weights_desc, hadamard_block), "a hadamard_block");
    std::memcpy(&desc, &whole, whole.size);
}

moeq_status moeq_weights_create(const moeq_weights_desc* desc, moeq_weights** out) {
    return create(out, [&] {
        const auto d = widen<moeq_weights_desc>(&non_null(desc, "desc"), MOEQ_WEIGHTS_DESC_INIT, "desc");
        const auto scale_type = static_cast<ScaleType>(d.scale_type);
        Weights weights{
            .format = d.format,
            .shape = {d.shape.experts, d.shape.rows, d.shape.cols},
            .expert_stride = d.expert_stride,
            .layout = static_cast<Layout>(d.layout),
            .row_stride = d.row_stride,
            .col_stride = d.col_stride,
            .scales = {scale_type, to_bytes(d.scales, d.scale_count * size_of(scale_type), "scales")},
            .block = {d.block_rows, d.block_cols},
            .expert_scales = {d.expert_scales, d.expert_scales != nullptr ? static_cast<size_t>(d.shape.experts) : 0},
            .zero_points = to_span(d.zero_points, d.zero_point_count, "zero_points"),
            .group_index = to_span(d.group_index, d.group_index_count, "group_index"),
            .input_scales = to_span(d.input_scales, d.input_scale_count, "input_scales"),
            .biases = to_bytes(d.biases, d.biases != nullptr ? d.scale_count * size_of(scale_type) : 0, "biases"),
            .hadamard_block = d.hadamard_block};
        if (d.data != nullptr || d.expert_data == nullptr) weights.data = to_bytes(d.data, d.data_bytes, "data");
        for (int64_t e = 0; d.expert_data != nullptr && e < d.shape.experts; ++e) {
            weights.expert_data.push_back(to_bytes(d.expert_data[e], d.data_bytes, "an entry of expert_data"));
        }
        weights.validate();
        return weights;
    });
}

moeq_status moeq_weights_pack(const moeq_weights* weights, const moeq_context* context, moeq_weights** out) {
    return create(out, [&] { return as_kind<Weights>(weights, "weights are packed already").pack(to_cpp(context)); });
}

moeq_status moeq_weights_pack_widened(const moeq_weights* weights, const moeq_context* context, moeq_weights** out) {
    return create(out, [&] {
        return as_kind<Weights>(weights, "weights are packed already").pack(to_cpp(context), {.widen = true});
    });
}

void moeq_weights_free(moeq_weights* weights) { delete weights; }

const char* moeq_weights_format(const moeq_weights* weights) {
    return guard_value<const char*>(nullptr, [&] {
        const auto* view = std::get_if<Weights>(&non_null(weights, "weights").value);
        return (view != nullptr ? view->format : std::get<PackedWeights>(weights->value).format()).name();
    });
}

moeq_shape moeq_weights_shape(const moeq_weights* weights) {
    const Shape shape = guard_value(Shape{0, 0, 0}, [&] { return shape_of(non_null(weights, "weights")); });
    return {shape.experts, shape.rows, shape.cols};
}

moeq_status moeq_weights_describe(const moeq_weights* weights, moeq_weights_desc* desc) {
    return guard([&] { describe(as_kind<Weights>(weights, "weights are packed"), non_null(desc, "desc")); });
}

moeq_status moeq_weights_dequantize(const moeq_weights* weights, float* out, size_t count) {
    return guard([&] { as_kind<Weights>(weights, "weights are packed").dequantize(to_span(out, count, "out")); });
}

moeq_status moeq_weights_unpack(const moeq_weights* weights, int64_t expert, void* out, size_t bytes) {
    return guard([&] {
        as_kind<PackedWeights>(weights, "weights are not packed")
            .unpack(expert, to_span(static_cast<std::byte*>(out), bytes, "out"));
    });
}

moeq_status moeq_weights_dequantize_expert(const moeq_weights* weights, int64_t expert, moeq_matrix out, void* stream) {
    return guard(
        [&] { as_kind<PackedWeights>(weights, "weights are not packed").dequantize(expert, to_cpp(out), stream); });
}
