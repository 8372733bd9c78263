#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "moeq/activation.hpp"
#include "moeq/export.h"
#include "moeq/matrix.hpp"
#include "moeq/options.hpp"
#include "moeq/weights.hpp"

namespace moeq {

struct ExpertsConfig {
    Activation activation = {};
    /// Optional, [experts, rows] of their projection, and copied. The down bias is added before the routing weight.
    std::span<const float> gate_bias = {};
    std::span<const float> up_bias = {};
    std::span<const float> down_bias = {};
    /// The routing weight scales the expert's input, not its output.
    bool weight_before_expert = false;
};

/// y[t] = sum over slots s of weights[t, s] * down_e(activation(gate_e x[t], up_e x[t])), where e = ids[t, s].
///
/// Copies share the weights, and any number of threads may call at once.
class MOEQ_API Experts {
  public:
    /// gate and up: [experts, intermediate, hidden]. down: [experts, hidden, intermediate].
    Experts(const std::optional<Operand>& gate, const Operand& up, const Operand& down,
            const ExpertsConfig& config = {}, const Options& options = {});

    /// x and y: [tokens, hidden]; they may be the same rows. ids and weights: [tokens, slots].
    /// An id of -1 is an empty slot. After an error y is untouched.
    void operator()(ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y, const CallOptions& call = {}) const;

    int64_t num_experts() const;
    int64_t hidden_size() const;
    int64_t intermediate_size() const;
    /// The kernels that would run for an expert that gets this many tokens, a line for each projection.
    std::string explain(int64_t tokens) const;

  private:
    friend class Layer;
    /// y = base + the experts' sum. `base` is [tokens, hidden], or null.
    void add_to(const float* base, ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y,
                const CallOptions& call) const;

    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
