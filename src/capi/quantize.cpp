#include "capi/bridge.hpp"

using namespace moeq;
using namespace moeq::capi;

moeq_status moeq_quantize(moeq_const_matrix values, const char* format, int64_t experts,
                          const moeq_quantize_options* options, moeq_weights** out, moeq_weights_desc* desc) {
    return create(out, [&] {
        const auto o = widen<moeq_quantize_options>(options, MOEQ_QUANTIZE_OPTIONS_INIT, "options");
        Weights weights = quantize(
            to_cpp(values), format, experts,
            {to_span(o.importance, o.importance_count, "importance"), {o.block_rows, o.block_cols}, to_cpp(o.context)});
        if (desc != nullptr) describe(weights, *desc);
        return weights;
    });
}

moeq_status moeq_quantize_activations(moeq_const_matrix x, moeq_precision precision, const moeq_context* context,
                                      moeq_activations** out) {
    return create(out,
                  [&] { return quantize_activations(to_cpp(x), static_cast<Precision>(precision), to_cpp(context)); });
}

moeq_status moeq_activations_part(const moeq_activations* activations, moeq_activation_part part, const void** data,
                                  size_t* bytes) {
    return guard([&] {
        const QuantizedActivations& q = non_null(activations, "activations").value;
        const auto all = [](const auto& vector) { return std::as_bytes(std::span(vector)); };
        const std::span<const std::byte> parts[] = {all(q.codes), all(q.scales), all(q.sums), all(q.row_scales),
                                                    all(q.values)};
        require(part >= 0 && part < std::ssize(parts), "part ", part, " is unknown");
        non_null(data, "data") = parts[part].data();
        non_null(bytes, "bytes") = parts[part].size();
    });
}

void moeq_activations_free(moeq_activations* activations) { delete activations; }
