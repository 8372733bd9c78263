#pragma once

// The operators in float64, on dequantized weights, written for clarity. No kernel shares code with these.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "moeq/layer.hpp"

namespace moeq::validation {

/// The promised bound on a layer's relative L2 error, for Gaussian inputs.
double tolerance(Precision precision);

/// The least exact of the types that an operator's `explain` names.
Precision precision_in(std::string_view explanation);

/// |got - want| / |want|, and NaN if either has one.
double relative_l2(std::span<const float> got, std::span<const double> want);

/// x: [tokens, cols]. Returns [tokens, rows].
std::vector<double> reference_product(const Weights& weights, int64_t expert, std::span<const double> x);

/// The router of `layer` is not used. ids and weights: [tokens, slots].
std::vector<double> reference_experts(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const double> weights);

/// The routing weights of the experts that moeq chose. Keys that nearly tie may fall either way in f32; any other
/// wrong choice gets a weight of NaN.
std::vector<double> reference_routing(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                      std::span<const int32_t> token_ids = {});

/// The whole block, with the experts that moeq chose.
std::vector<double> reference_layer(const LayerWeights& layer, std::span<const float> x, std::span<const int32_t> ids,
                                    std::span<const int32_t> token_ids = {});

}  // namespace moeq::validation
