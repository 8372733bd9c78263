#pragma once

// The operators in float64, on dequantized weights, written for clarity. They share no code with kernels,
// except the rounding of operands if that is asked for.

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moeq/layer.hpp"

namespace moeq::validation {

/// The promised bound on a layer's relative L2 error, for Gaussian inputs.
double tolerance(Precision precision);

/// The least exact of the types that an operator's `explain` names.
Precision precision_in(std::string_view explanation);

/// What a kernel rounds its operands to.
struct Rounding {
    Precision activations = Precision::f32;
    /// A GPU's matrix unit takes both in this type: bf16, or f16 with a power of two for each row.
    Precision both = Precision::f32;
    /// Whether weights get there as bf16_pairs.hpp says.
    bool in_pairs = false;

    auto operator<=>(const Rounding&) const = default;
};

/// From one line of `explain`.
Rounding rounding_in(std::string_view line);

/// The lines of `explain` for an expert that gets this many tokens. With it, a reference rounds as those kernels do.
using Explain = std::function<std::string(int64_t tokens)>;

/// |got - want| / |want|, and NaN if either has one.
double relative_l2(std::span<const float> got, std::span<const double> want);

/// x: [tokens, cols]. Returns [tokens, rows].
std::vector<double> reference_product(const Weights& weights, int64_t expert, std::span<const double> x,
                                      const Rounding& rounding = {});

/// The router of `layer` is not used. ids and weights: [tokens, slots].
std::vector<double> reference_experts(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const double> weights, const Explain& explain = {});

/// The routing weights of the experts that moeq chose. Keys that nearly tie may fall either way in f32; any other
/// wrong choice gets a weight of NaN.
std::vector<double> reference_routing(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const int32_t> token_ids = {});

/// The whole block, with the experts that moeq chose.
std::vector<double> reference_layer(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                    std::span<const int32_t> token_ids = {}, const Explain& explain = {});

}  // namespace moeq::validation
