// Runs a model's first MoE layer on a token of ones: run_layer model.gguf

#include <iostream>
#include <moeq/moeq.hpp>
#include <vector>

int main(int argc, char** argv) try {
    const moeq::Checkpoint model(argc > 1 ? argv[1] : "model.gguf");
    const moeq::Layer layer = model.layer(model.moe_layers()[0]);

    const int64_t hidden = layer.experts().hidden_size();
    const std::vector<float> x(hidden, 1);
    std::vector<float> y(hidden);
    layer({x.data(), 1, hidden}, {y.data(), 1, hidden});

    for (const float value : y) std::cout << value << '\n';
} catch (const moeq::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
