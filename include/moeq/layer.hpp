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

/// An expert that every token goes through: matrices with one expert each.
struct SharedExpert {
    std::optional<Weights> gate = {};
    Weights up = {};
    Weights down = {};
    Activation activation = {};
    /// Optional, [1, 1, hidden]: the sigmoid of its product with a token scales that token's output.
    std::optional<Weights> output_gate = {};
};

/// A token over the root of its mean square plus `epsilon`, times `weights`. Only for the CPU.
struct RmsNorm {
    std::span<const float> weights = {};
    float epsilon = 0;
};

/// For routed experts that are narrower than the tokens: matrices with one expert each.
struct LatentProjections {
    Weights into = {};
    Weights out_of = {};
    /// Optional: for the experts' sum, before `out_of`.
    std::optional<RmsNorm> norm = {};
};

/// A whole MoE block, before packing.
struct MOEQ_API LayerWeights {
    /// [1, experts, hidden]: gives the logits, always in f32.
    Weights router = {};
    RouterConfig routing = {};
    std::optional<Weights> gate = {};
    Weights up = {};
    Weights down = {};
    ExpertsConfig experts = {};
    /// Optional, [experts]: added to the logits.
    std::span<const float> router_bias = {};
    /// Optional, [vocabulary, top_k]: each token id's experts. The router then only weighs them.
    ConstMatrix token_experts = {};
    std::optional<SharedExpert> shared = {};
    /// Optional: whatever keeps the spans and `token_experts` alive. A Layer copies them.
    std::shared_ptr<const void> owner = {};
    std::optional<LatentProjections> latent = {};
    /// Optional: for the tokens. The router takes them without its weights.
    std::optional<RmsNorm> input_norm = {};
    /// Optional, [experts]: multiplies the routing weights. Only for the CPU.
    std::span<const float> routing_scales = {};
    /// Optional, for Phi's SparseMixer: an expert's weight is a softmax over the logits that are within twice this
    /// share of its own, but for those of better experts. Only for the CPU.
    std::optional<float> mixer_jitter = {};

    /// Of the tokens.
    int64_t hidden_size() const { return latent ? latent->into.shape.cols : up.shape.cols; }
    /// Throws unless the fields agree with each other.
    void validate() const;
    /// The memory that a Layer of these holds, if it repacks.
    int64_t packed_bytes() const;
    int64_t packed_bytes(const Context& context, const PackOptions& options) const;
};

/// A whole MoE block: the router, the routed experts and the shared one.
///
/// Copies share the weights, and any number of threads may call at once.
class MOEQ_API Layer {
  public:
    explicit Layer(const LayerWeights& weights, const Options& options = {}, const PackOptions& packing = {});

    /// x and y: [tokens, hidden]; they may be the same rows.
    void operator()(ConstMatrix x, Matrix y, const CallOptions& call = {}) const;
    /// token_ids: [tokens, 1]. Layers that route by token id need them, and others ignore them.
    void operator()(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call = {}) const;
    /// As `Experts::submit`.
    [[nodiscard]] Pending submit(ConstMatrix x, Matrix y, const CallOptions& call = {}) const;
    [[nodiscard]] Pending submit(ConstMatrix x, ConstMatrix token_ids, Matrix y, const CallOptions& call = {}) const;
    /// The routing alone. ids and weights: [tokens, top_k].
    void route(ConstMatrix x, Matrix ids, Matrix weights, const CallOptions& call = {}) const;
    void route(ConstMatrix x, ConstMatrix token_ids, Matrix ids, Matrix weights, const CallOptions& call = {}) const;

    const Router& router() const;
    const Experts& experts() const;
    /// Of the tokens. Latent experts have a smaller one.
    int64_t hidden_size() const;
    /// The number of token ids if the layer routes by them, and otherwise 0.
    int64_t vocabulary() const;
    /// The kernels that a call with this many tokens would use if routing were even.
    std::string explain(int64_t tokens) const;

  private:
    friend class Checkpoint;
    /// With its routed experts already built.
    Layer(const LayerWeights& weights, const Experts& routed, const Options& options, const PackOptions& packing);

    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
