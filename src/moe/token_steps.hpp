#pragma once

// The small steps that a few families put around their router and experts. Each is on the host, a token at a time.

#include <vector>

#include "cpu/device.hpp"
#include "moeq/layer.hpp"

namespace moeq {

/// An RmsNorm with its own weights. The outputs are f32, and may be the input.
class Normalizer {
  public:
    Normalizer(const RmsNorm& norm, const cpu::Device& device)
        : weights_(norm.weights.begin(), norm.weights.end()), epsilon_(norm.epsilon), device_(device) {}

    void normalize(const ConstMatrix& x, const Matrix& out) const;
    void apply_weights(const Matrix& tokens) const;

  private:
    std::vector<float> weights_;
    float epsilon_;
    const cpu::Device& device_;
};

/// Changes the weights that a router gave, as `LayerWeights::mixer_jitter` and `routing_scales` ask.
class Reweigher {
  public:
    explicit Reweigher(const LayerWeights& layer)
        : scales_(layer.routing_scales.begin(), layer.routing_scales.end()), jitter_(layer.mixer_jitter) {}

    bool is_needed() const { return jitter_ || !scales_.empty(); }
    /// The logits are f32, with no gaps.
    void operator()(const ConstMatrix& logits, const ConstMatrix& ids, const Matrix& weights) const;

  private:
    std::vector<float> scales_;
    std::optional<float> jitter_;
};

}  // namespace moeq
