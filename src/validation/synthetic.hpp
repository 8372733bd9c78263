#pragma once

// Seeded inputs for verifying and timing without a model.

#include <cstdint>
#include <random>
#include <span>
#include <vector>

#include "moeq/weights.hpp"

namespace moeq::validation {

using Rng = std::mt19937_64;

std::vector<float> gaussian(int64_t count, Rng& rng);

/// Zeros if the vocabulary is 0.
std::vector<int32_t> random_token_ids(int64_t count, int64_t vocabulary, Rng& rng);

/// Random blocks, with every code in use, whose weights have a mean near 0 and an RMS near 1 / sqrt(cols).
/// The result owns its bytes.
Weights random_weights(Format format, const Shape& shape, Rng& rng);

/// Draws distinct experts for each token. The r-th most popular is 1 / r^skew times as likely as the first, so a
/// skew of 0 is uniform. Which experts are popular changes with every call.
void random_routing(std::span<int32_t> ids, int top_k, int experts, double skew, Rng& rng);

}  // namespace moeq::validation
