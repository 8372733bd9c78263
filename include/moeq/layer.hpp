#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "moeq/experts.hpp"
#include "moeq/export.h"
#include "moeq/matrix.hpp"
#include "moeq/options.hpp"
#include "moeq/router.hpp"
#include "moeq/weights.hpp"

namespace moeq {

/// A whole MoE block, before packing.
struct MOEQ_API LayerWeights {
    /// [1, experts, hidden]: gives the logits, always in f32.
    Weights router = {};
    RouterConfig routing = {};
    std::optional<Weights> gate = {};
    Weights up = {};
    Weights down = {};
    ExpertsConfig experts = {};

    /// The memory that a Layer of these holds, if it repacks.
    int64_t packed_bytes() const;
};

/// A whole MoE block: the router and its experts.
///
/// Copies share the weights, and any number of threads may call at once.
class MOEQ_API Layer {
  public:
    explicit Layer(const LayerWeights& weights, const Options& options = {}, const PackOptions& packing = {});

    /// x and y: [tokens, hidden]; they may be the same rows.
    void operator()(ConstMatrix x, Matrix y, const CallOptions& call = {}) const;
    /// token_ids: [tokens, 1]. Only layers that route by token id read them.
    void operator()(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call = {}) const;
    /// The routing alone. ids and weights: [tokens, top_k].
    void route(ConstMatrix x, Matrix ids, Matrix weights, const CallOptions& call = {}) const;
    void route(ConstMatrix x, ConstMatrix token_ids, Matrix ids, Matrix weights, const CallOptions& call = {}) const;

    const Router& router() const;
    const Experts& experts() const;
    /// The kernels that a call with this many tokens would use if routing were even.
    std::string explain(int64_t tokens) const;

  private:
    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
