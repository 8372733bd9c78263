#include "validation/reference.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "support/errors.hpp"

namespace moeq::validation {
namespace {

double activate(const Activation& activation, double v) {
    v = std::min<double>(v, activation.gate_limit);
    switch (activation.kind) {
        case Activation::Kind::silu: v /= 1 + std::exp(-activation.alpha * v); break;
        case Activation::Kind::gelu: v *= std::erfc(-v / std::numbers::sqrt2) / 2; break;
        case Activation::Kind::gelu_tanh:
            v *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
            break;
        case Activation::Kind::relu: v = std::max(v, 0.0); break;
        case Activation::Kind::relu2: v = std::pow(std::max(v, 0.0), 2); break;
    }
    return std::min<double>(v, activation.output_limit);
}

std::vector<double> project(const Weights& weights, std::span<const float> bias, int64_t expert,
                            std::span<const double> x) {
    std::vector<double> y = reference_product(weights, expert, x);
    const int64_t rows = weights.shape.rows;
    for (int64_t i = 0; i < std::ssize(y) && !bias.empty(); ++i) y[i] += bias[expert * rows + i % rows];
    return y;
}

std::vector<double> run_expert(const LayerWeights& layer, int64_t expert, std::span<const double> x) {
    const ExpertsConfig& config = layer.experts;
    const Activation& activation = config.activation;
    std::vector<double> h = project(layer.up, config.up_bias, expert, x);
    if (layer.gate) {
        const std::vector<double> gate = project(*layer.gate, config.gate_bias, expert, x);
        for (size_t i = 0; i < h.size(); ++i) {
            const double up = std::clamp<double>(h[i], -activation.up_limit, activation.up_limit);
            h[i] = activate(activation, gate[i]) * (up + activation.up_offset);
        }
    } else {
        for (double& value : h) value = activate(activation, value);
    }
    return project(layer.down, config.down_bias, expert, h);
}

}  // namespace

double tolerance(Precision precision) {
    switch (precision) {
        case Precision::f32: return 1e-5;
        case Precision::bf16:
        case Precision::f16: return 6e-3;
        case Precision::fp8: return 6e-2;
        case Precision::nvfp4: return 0.2;
        case Precision::mxfp4: return 0.27;
        default: return 2e-2;
    }
}

Precision precision_in(std::string_view explanation) {
    for (const char* name : {"mxfp4", "nvfp4", "fp8", "int8", "bf16", "f16"}) {
        if (explanation.find(concat(" x ", name)) != std::string_view::npos) return parse_precision(name);
    }
    return Precision::f32;
}

double relative_l2(std::span<const float> got, std::span<const double> want) {
    require(got.size() == want.size(), "cannot compare ", got.size(), " values with ", want.size());
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < got.size(); ++i) {
        error += (got[i] - want[i]) * (got[i] - want[i]);
        norm += want[i] * want[i];
    }
    return error == 0 ? 0 : std::sqrt(error / norm);
}

std::vector<double> reference_product(const Weights& weights, int64_t expert, std::span<const double> x) {
    const int64_t rows = weights.shape.rows;
    const int64_t cols = weights.shape.cols;
    const int64_t tokens = std::ssize(x) / cols;
    std::vector<double> y(tokens * rows);
    constexpr int64_t kRowsAtOnce = 32;
    std::vector<float> decoded(kRowsAtOnce * cols);
    for (int64_t r = 0; r < rows; ++r) {
        if (r % kRowsAtOnce == 0) {
            weights.dequantize(expert, r, std::span(decoded).first(std::min(kRowsAtOnce, rows - r) * cols));
        }
        const float* row = &decoded[r % kRowsAtOnce * cols];
        for (int64_t t = 0; t < tokens; ++t) {
            double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
            for (int64_t c = 0; c < cols; ++c) sum += row[c] * x[t * cols + c];
            y[t * rows + r] = sum;
        }
    }
    return y;
}

std::vector<double> reference_experts(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const double> weights) {
    const int64_t hidden = layer.up.shape.cols;
    const bool before = layer.experts.weight_before_expert;
    std::vector<double> y(x.size());
    if (ids.empty()) return y;
    const int64_t slots = std::ssize(ids) / (std::ssize(x) / hidden);
    for (int32_t expert = 0; expert < layer.up.shape.experts; ++expert) {
        std::vector<int64_t> mine;
        std::vector<double> inputs;
        for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
            if (ids[slot] != expert) continue;
            mine.push_back(slot);
            for (const float value : x.subspan(slot / slots * hidden, hidden)) {
                inputs.push_back(value * (before ? weights[slot] : 1));
            }
        }
        if (mine.empty()) continue;
        const std::vector<double> outputs = run_expert(layer, expert, inputs);
        for (int64_t i = 0; i < std::ssize(outputs); ++i) {
            const int64_t slot = mine[i / hidden];
            y[slot / slots * hidden + i % hidden] += outputs[i] * (before ? 1 : weights[slot]);
        }
    }
    return y;
}

std::vector<double> reference_routing(const LayerWeights& layer, std::span<const float> x,
                                      std::span<const int32_t> ids) {
    const RouterConfig& config = layer.routing;
    require(config.scoring == Scoring::softmax && config.bias.empty() && config.groups == 1,
            "the reference has only plain softmax routing");
    const int64_t experts = layer.router.shape.rows;
    const std::vector<double> all_logits = reference_product(layer.router, 0, std::vector<double>(x.begin(), x.end()));
    std::vector<double> weights;
    for (int64_t token = 0; token * config.top_k < std::ssize(ids); ++token) {
        const auto logits = std::span(all_logits).subspan(token * experts, experts);
        const auto chosen = ids.subspan(token * config.top_k, config.top_k);
        std::vector<double> ranked(logits.begin(), logits.end());
        std::stable_sort(ranked.begin(), ranked.end(), std::greater());
        double sum = 0;
        for (int64_t rank = 0; rank < (config.normalize ? config.top_k : experts); ++rank) {
            sum += std::exp(ranked[rank] - ranked[0]);
        }
        const double slack = 1e-5 * std::max(ranked.front(), -ranked.back());
        for (int rank = 0; rank < config.top_k; ++rank) {
            const double logit = logits[chosen[rank]];
            const bool right =
                std::abs(logit - ranked[rank]) <= slack && std::count(chosen.begin(), chosen.end(), chosen[rank]) == 1;
            weights.push_back(right ? std::exp(logit - ranked[0]) / sum * config.scale : std::nan(""));
        }
    }
    return weights;
}

}  // namespace moeq::validation
