#include "validation/reference.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>
#include <utility>

#include "formats/side_scales.hpp"
#include "moe/arguments.hpp"
#include "quantize/activations.hpp"
#include "quantize/hadamard.hpp"
#include "validation/bf16_pairs.hpp"

namespace moeq::validation {
namespace {

double soft_limit(double v, double limit) { return std::isinf(limit) ? v : limit * std::tanh(v / limit); }

double limit_up(const Activation& activation, double up) {
    const double limit = activation.up_limit;
    return activation.kind == Activation::Kind::situ ? soft_limit(up, limit) : std::clamp(up, -limit, limit);
}

double activate(const Activation& activation, double gate) {
    double v = std::min<double>(gate, activation.gate_limit);
    switch (activation.kind) {
        case Activation::Kind::silu: v /= 1 + std::exp(-activation.alpha * v); break;
        case Activation::Kind::gelu: v *= std::erfc(-v / std::numbers::sqrt2) / 2; break;
        case Activation::Kind::gelu_tanh:
            v *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
            break;
        case Activation::Kind::relu: v = std::max(v, 0.0); break;
        case Activation::Kind::relu2: v = std::pow(std::max(v, 0.0), 2); break;
        case Activation::Kind::situ: v = soft_limit(gate, activation.gate_limit) / (1 + std::exp(-gate)); break;
    }
    return std::min<double>(v, activation.output_limit);
}

/// `factors` has one for each token, or none.
std::vector<double> project(const Weights& weights, std::span<const float> bias, int64_t expert,
                            std::span<const double> x, std::span<const double> factors = {},
                            const Rounding& rounding = {}) {
    std::vector<double> y = reference_product(weights, expert, x, rounding);
    const int64_t rows = weights.shape.rows;
    for (int64_t i = 0; i < std::ssize(y); ++i) {
        y[i] = y[i] * (factors.empty() ? 1 : factors[i / rows]) + (bias.empty() ? 0 : bias[expert * rows + i % rows]);
    }
    return y;
}

/// Of the product whose line of the explanation starts with `name`.
Rounding rounding_of(const std::string& name, const Explain& explain, int64_t tokens) {
    const std::string lines = explain ? concat("\n", explain(tokens), "\n") : "";
    const size_t start = lines.find(concat("\n", name, ": "));
    if (start == std::string::npos) return {};
    return rounding_in(std::string_view(lines).substr(start, lines.find('\n', start + 1) - start));
}

void normalize(std::span<double> tokens, const std::optional<RmsNorm>& norm, bool weighted) {
    for (size_t first = 0; norm && first < tokens.size(); first += norm->weights.size()) {
        const std::span token = tokens.subspan(first, norm->weights.size());
        const double squares = std::inner_product(token.begin(), token.end(), token.begin(), 0.0);
        const double root = std::sqrt(squares / static_cast<double>(token.size()) + norm->epsilon);
        for (size_t col = 0; col < token.size(); ++col) token[col] *= (weighted ? norm->weights[col] : 1) / root;
    }
}

/// Of the last of `chosen`.
double mixer_weight(std::span<const double> logits, std::span<const int32_t> chosen, double jitter) {
    std::vector<double> kept(logits.begin(), logits.end());
    const double own = logits[chosen.back()];
    for (double& z : kept) z = own - z > 2 * jitter * std::max(std::abs(z), own) ? -INFINITY : z;
    for (const int32_t better : chosen.first(chosen.size() - 1)) kept[better] = -INFINITY;
    double sum = 0;
    for (const double z : kept) sum += std::exp(z - own);
    return 1 / sum;
}

/// Of a LayerWeights or a SharedExpert, whose lines in the explanation start with `prefix`.
std::vector<double> run_expert(const auto& layer, const ExpertsConfig& config, int64_t expert,
                               std::span<const double> x, std::span<const double> factors, const Explain& explain,
                               const char* prefix) {
    const auto rounding = [&](const char* matrix) {
        return rounding_of(concat(prefix, matrix), explain, std::ssize(x) / layer.up.shape.cols);
    };
    const Activation& activation = config.activation;
    std::vector<double> h = project(layer.up, config.up_bias, expert, x, factors, rounding("up"));
    if (layer.gate) {
        const std::vector<double> gate = project(*layer.gate, config.gate_bias, expert, x, factors, rounding("gate"));
        for (size_t i = 0; i < h.size(); ++i)
            h[i] = activate(activation, gate[i]) * (limit_up(activation, h[i]) + activation.up_offset);
    } else {
        for (double& value : h) value = activate(activation, value);
    }
    return project(layer.down, config.down_bias, expert, h, {}, rounding("down"));
}

std::vector<double> scores_of(Scoring scoring, std::span<const double> logits) {
    const double largest = std::ranges::max(logits);
    double sum = 0;
    for (const double z : logits) sum += std::exp(z - largest);
    std::vector<double> scores;
    for (const double z : logits) {
        if (scoring == Scoring::softmax) scores.push_back(std::exp(z - largest) / sum);
        if (scoring == Scoring::sigmoid) scores.push_back(1 / (1 + std::exp(-z)));
        if (scoring == Scoring::sqrt_softplus) scores.push_back(std::sqrt(z > 40 ? z : std::log1p(std::exp(z))));
    }
    return scores;
}

std::vector<double> descending(std::span<const double> values) {
    std::vector<double> sorted(values.begin(), values.end());
    std::ranges::stable_sort(sorted, std::greater());
    return sorted;
}

/// Whether these are the best keys of the best groups, in order, but for near ties.
bool well_chosen(const RouterConfig& config, std::vector<double> keys, std::span<const int32_t> chosen) {
    const double slack = 1e-5 * std::max(std::ranges::max(keys), -std::ranges::min(keys));
    const size_t size = keys.size() / config.groups;
    std::vector<double> groups;
    for (size_t first = 0; first < keys.size(); first += size) {
        const std::vector<double> best = descending(std::span(keys).subspan(first, size));
        const bool used = std::ranges::any_of(chosen, [&](int32_t id) { return id / size == first / size; });
        const bool two = config.group_scoring == GroupScoring::top2_sum && size > 1;
        groups.push_back(best[0] + (two ? best[1] : 0) + (used ? 2 * slack : 0));
    }
    const double worst_kept = descending(groups)[config.top_groups - 1];
    for (size_t e = 0; e < keys.size(); ++e) keys[e] = groups[e / size] >= worst_kept ? keys[e] : -INFINITY;
    const std::vector<double> ranked = descending(keys);
    for (size_t rank = 0; rank < chosen.size(); ++rank) {
        if (!(std::abs(keys[chosen[rank]] - ranked[rank]) <= slack) || std::ranges::count(chosen, chosen[rank]) != 1)
            return false;
    }
    return true;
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

Rounding rounding_in(std::string_view line) {
    const auto has = [&](const char* text) { return line.find(text) != std::string_view::npos; };
    if (has("metal ")) return {.both = precision_in(line)};
    if (has("sm_") && has("bf16,")) return {precision_in(line), Precision::bf16, true};
    return {precision_in(line)};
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

std::vector<double> reference_product(const Weights& weights, int64_t expert, std::span<const double> exact_x,
                                      const Rounding& rounding) {
    const int64_t rows = weights.shape.rows;
    const int64_t cols = weights.shape.cols;
    const int64_t tokens = std::ssize(exact_x) / cols;
    std::vector<double> x(exact_x.begin(), exact_x.end());
    // Kernels apply an expert's scale to their sums, so it has no part in the rounding.
    Weights unscaled = weights;
    const std::span<const float> scales = std::exchange(unscaled.expert_scales, {});
    for (int64_t t = 0; t < tokens && rounding != Rounding(); ++t) {
        // Inputs are scaled and rotated before they are rounded.
        unscaled.input_scales = {};
        unscaled.hadamard_block = 0;
        std::vector<float> token(&x[t * cols], &x[t * cols] + cols);
        if (const float* factors = columns_of(weights.input_scales, cols, expert))
            std::transform(token.begin(), token.end(), factors, token.begin(), std::multiplies());
        rotate_by_hadamard(token, weights.hadamard_block);
        round_activations(rounding.activations, token.data(), cols);
        round_activations(rounding.both, token.data(), cols);
        std::ranges::copy(token, &x[t * cols]);
    }
    std::vector<double> y(tokens * rows);
    constexpr int64_t kRowsAtOnce = 32;
    std::vector<float> decoded(kRowsAtOnce * cols);
    for (int64_t r = 0; r < rows; ++r) {
        if (r % kRowsAtOnce == 0) {
            unscaled.dequantize(expert, r, std::span(decoded).first(std::min(kRowsAtOnce, rows - r) * cols));
        }
        float* row = &decoded[r % kRowsAtOnce * cols];
        if (rounding.in_pairs) round_as_bf16_pairs(unscaled, expert, r, {row, static_cast<size_t>(cols)});
        round_activations(rounding.both, row, cols);
        for (int64_t t = 0; t < tokens; ++t) {
            double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
            for (int64_t c = 0; c < cols; ++c) sum += row[c] * x[t * cols + c];
            y[t * rows + r] = scales.empty() ? sum : sum * scales[expert];
        }
    }
    return y;
}

std::vector<double> reference_experts(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const double> weights, const Explain& explain) {
    const int64_t hidden = layer.up.shape.cols;
    const bool before = layer.experts.weight_before_expert;
    std::vector<double> y(x.size());
    if (ids.empty()) return y;
    const int64_t slots = std::ssize(ids) / (std::ssize(x) / hidden);
    for (int32_t expert = 0; expert < layer.up.shape.experts; ++expert) {
        std::vector<int64_t> mine;
        std::vector<double> inputs, factors;
        for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
            if (ids[slot] != expert) continue;
            mine.push_back(slot);
            std::ranges::copy(x.subspan(slot / slots * hidden, hidden), std::back_inserter(inputs));
            if (before) factors.push_back(weights[slot]);
        }
        if (mine.empty()) continue;
        const std::vector<double> outputs = run_expert(layer, layer.experts, expert, inputs, factors, explain, "");
        for (int64_t i = 0; i < std::ssize(outputs); ++i) {
            const int64_t slot = mine[i / hidden];
            y[slot / slots * hidden + i % hidden] += outputs[i] * (before ? 1 : weights[slot]);
        }
    }
    return y;
}

std::vector<double> reference_routing(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const int32_t> token_ids) {
    const RouterConfig& config = layer.routing;
    const int64_t experts = layer.router.shape.rows;
    std::vector<double> tokens(x.begin(), x.end());
    normalize(tokens, layer.input_norm, false);
    const std::vector<double> all_logits = project(layer.router, layer.router_bias, 0, tokens);
    std::vector<double> weights;
    for (int64_t token = 0; token * config.top_k < std::ssize(ids); ++token) {
        const auto logits = std::span(all_logits).subspan(token * experts, experts);
        const auto chosen = ids.subspan(token * config.top_k, config.top_k);
        const std::vector<double> scores = scores_of(config.scoring, logits);
        std::vector<double> keys = scores;
        for (size_t e = 0; e < config.bias.size(); ++e) keys[e] += config.bias[e];
        if (config.bias.empty() && config.top_groups == config.groups) keys.assign(logits.begin(), logits.end());

        bool right = layer.token_experts.rows != 0 || well_chosen(config, keys, chosen);
        double sum = 0;
        for (int k = 0; k < config.top_k; ++k) {
            if (layer.token_experts.rows != 0)
                right &= chosen[k] == integer_at(layer.token_experts, token_ids[token], k);
            sum += chosen[k] >= 0 ? scores[chosen[k]] : 0;
        }
        for (int k = 0; k < config.top_k; ++k) {
            const int32_t id = chosen[k];
            double weight = id >= 0 ? scores[id] / (config.normalize ? sum : 1) * config.scale : 0;
            if (layer.mixer_jitter && right) weight = mixer_weight(logits, chosen.first(k + 1), *layer.mixer_jitter);
            if (!layer.routing_scales.empty() && id >= 0) weight *= layer.routing_scales[id];
            weights.push_back(right ? weight : std::nan(""));
        }
    }
    return weights;
}

std::vector<double> reference_layer(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                    std::span<const int32_t> token_ids, const Explain& explain) {
    std::vector<double> inputs(x.begin(), x.end());
    normalize(inputs, layer.input_norm, true);
    const auto through = [&](const Weights& matrix, const char* name, std::span<const double> tokens) {
        return reference_product(matrix, 0, tokens, rounding_of(name, explain, std::ssize(x) / layer.hidden_size()));
    };
    const std::vector<double> narrow = layer.latent ? through(layer.latent->into, "into latent", inputs) : inputs;
    std::vector<double> y = reference_experts(layer, std::vector<float>(narrow.begin(), narrow.end()), ids,
                                              reference_routing(layer, x, ids, token_ids), explain);
    if (layer.latent) {
        normalize(y, layer.latent->norm, true);
        y = through(layer.latent->out_of, "out of latent", y);
    }
    if (!layer.shared) return y;
    const SharedExpert& shared = *layer.shared;
    const std::vector<double> outputs = run_expert(shared, {shared.activation}, 0, inputs, {}, explain, "shared ");
    const auto logits = shared.output_gate ? reference_product(*shared.output_gate, 0, inputs) : std::vector<double>();
    for (size_t i = 0; i < y.size(); ++i) {
        y[i] += outputs[i] / (logits.empty() ? 1 : 1 + std::exp(-logits[i / layer.hidden_size()]));
    }
    return y;
}

}  // namespace moeq::validation
