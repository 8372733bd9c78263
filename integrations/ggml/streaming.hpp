#pragma once

// Experts that stay in the model's files. One cache serves all the models of a process.

#include <optional>
#include <vector>

#include "host/nodes.hpp"
#include "moeq/expert_cache.hpp"

namespace moeq::plugin {

/// Whether a model with this many bytes for the plug-in streams its experts.
bool should_stream(size_t bytes);
/// It lasts while anyone holds it.
std::shared_ptr<const ExpertCache> shared_cache();

bool is_routed(const Tensor& weights);
/// As `weights_in`, for a tensor whose bytes the host has mapped at `source`.
std::vector<PackedWeights> stream(const ExpertCache& cache, const Tensor& weights, const void* source);

/// At a model's first product of experts: says the budget, and the rate to expect. By default all its slots are used.
void announce_streaming(const Tensor& product, int64_t slots = 0);
/// Says the hit rate and the bytes read, if there is a cache.
void report_streaming();

}  // namespace moeq::plugin
