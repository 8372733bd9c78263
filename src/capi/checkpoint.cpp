#include "capi/bridge.hpp"

using namespace moeq;
using namespace moeq::capi;

moeq_status moeq_checkpoint_open(const char* path, moeq_checkpoint** out) {
    return create(out, [&] { return Checkpoint(&non_null(path, "path")); });
}

void moeq_checkpoint_free(moeq_checkpoint* checkpoint) { delete checkpoint; }

const char* moeq_checkpoint_architecture(const moeq_checkpoint* checkpoint) {
    return guard_value<const char*>(nullptr,
                                    [&] { return non_null(checkpoint, "checkpoint").value.architecture().c_str(); });
}

int32_t moeq_checkpoint_moe_layer(const moeq_checkpoint* checkpoint, size_t index) {
    return guard_value(-1, [&] {
        const std::vector<int>& numbers = non_null(checkpoint, "checkpoint").value.moe_layers();
        return index < numbers.size() ? numbers[index] : -1;
    });
}

moeq_status moeq_checkpoint_layer(const moeq_checkpoint* checkpoint, int32_t number, const moeq_options* options,
                                  moeq_layer** out) {
    return create(out, [&] { return non_null(checkpoint, "checkpoint").value.layer(number, to_cpp(options)); });
}

void moeq_layer_free(moeq_layer* layer) { delete layer; }

moeq_shape moeq_layer_shape(const moeq_layer* layer) {
    return guard_value(moeq_shape{}, [&] {
        const Layer& block = non_null(layer, "layer").value;
        return moeq_shape{block.experts().num_experts(), block.experts().intermediate_size(), block.hidden_size()};
    });
}

int32_t moeq_layer_top_k(const moeq_layer* layer) {
    return guard_value(0, [&] { return non_null(layer, "layer").value.router().config().top_k; });
}

int64_t moeq_layer_vocabulary(const moeq_layer* layer) {
    return guard_value(int64_t{0}, [&] { return non_null(layer, "layer").value.vocabulary(); });
}

moeq_status moeq_layer_run(const moeq_layer* layer, moeq_const_matrix x, const moeq_const_matrix* token_ids,
                           moeq_matrix y, const moeq_call_options* call) {
    return guard([&] {
        const Layer& block = non_null(layer, "layer").value;
        if (token_ids == nullptr) return block(to_cpp(x), to_cpp(y), to_cpp(call));
        block(to_cpp(x), to_cpp(*token_ids), to_cpp(y), to_cpp(call));
    });
}

moeq_status moeq_layer_submit(const moeq_layer* layer, moeq_const_matrix x, const moeq_const_matrix* token_ids,
                              moeq_matrix y, const moeq_call_options* call, moeq_pending** out) {
    return create(out, [&] {
        const Layer& block = non_null(layer, "layer").value;
        if (token_ids == nullptr) return block.submit(to_cpp(x), to_cpp(y), to_cpp(call));
        return block.submit(to_cpp(x), to_cpp(*token_ids), to_cpp(y), to_cpp(call));
    });
}

moeq_status moeq_layer_experts(const moeq_layer* layer, moeq_experts** out) {
    return create(out, [&] { return non_null(layer, "layer").value.experts(); });
}

moeq_status moeq_layer_route(const moeq_layer* layer, moeq_const_matrix x, const moeq_const_matrix* token_ids,
                             moeq_matrix ids, moeq_matrix weights, const moeq_call_options* call) {
    return guard([&] {
        const Layer& block = non_null(layer, "layer").value;
        if (token_ids == nullptr) return block.route(to_cpp(x), to_cpp(ids), to_cpp(weights), to_cpp(call));
        block.route(to_cpp(x), to_cpp(*token_ids), to_cpp(ids), to_cpp(weights), to_cpp(call));
    });
}

size_t moeq_layer_explain(const moeq_layer* layer, int64_t tokens, char* text, size_t capacity) {
    return explain(layer, tokens, text, capacity);
}
