#pragma once

// How CUDA's tensor cores get weights in bf16.

#include <span>

#include "moeq/weights.hpp"

namespace moeq::validation {

/// Rounds a dequantized row. Where at least 16 integer codes share a scale, a weight is (code - centre) * scale + bias,
/// with the scale and the bias each rounded before the result is. The centre is the format's zero, or if it has biases
/// the middle of its codes. Any other weight is rounded once.
void round_as_bf16_pairs(const Weights& weights, int64_t expert, int64_t row, std::span<float> values);

}  // namespace moeq::validation
