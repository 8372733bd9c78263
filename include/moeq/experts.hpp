#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "moeq/activation.hpp"
#include "moeq/export.h"
#include "moeq/matrix.hpp"
#include "moeq/options.hpp"
#include "moeq/pending.hpp"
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
    /// Optional, and copied: id i means expert `expert_map[i]` of the weights and biases. Experts that no id means are
    /// not packed, and one that several mean is packed once.
    std::span<const int32_t> expert_map = {};
};

/// Where one part of an expert is written, each with no gaps. Gate rows come before up rows, and so do their scales.
/// Biases go where zero points would. What is left empty goes to new memory.
struct ExportBuffers {
    std::span<std::byte> gate_up = {};
    std::span<std::byte> down = {};
    std::span<std::byte> gate_up_scales = {};
    std::span<std::byte> down_scales = {};
    std::span<std::byte> gate_up_zero_points = {};
    std::span<std::byte> down_zero_points = {};
};

/// From `first` up to `end`, along the intermediate size.
struct ExportRange {
    int64_t first = 0;
    int64_t end = 0;
};

struct ExportOptions {
    /// Equal parts, unless there are `ranges`.
    int64_t parts = 1;
    std::vector<ExportRange> ranges = {};
    /// None, or one for each part.
    std::vector<ExportBuffers> buffers = {};
};

/// Some rows of gate and up, and those columns of down. They own their memory, except for the caller's buffers.
struct ExpertPart {
    std::optional<Weights> gate = {};
    Weights up = {};
    Weights down = {};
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
    /// Checks the arguments and returns. The context runs submitted calls in order, on a thread of its own. The mask is
    /// copied; the matrices must be left alone until the call is done.
    [[nodiscard]] Pending submit(ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y,
                                 const CallOptions& call = {}) const;

    /// One expert's original bytes and scales, in `Layout::rows`. A cut inside a block is an error.
    std::vector<ExpertPart> export_expert(int64_t id, const ExportOptions& options = {}) const;

    /// The number of ids: with an expert map, its size.
    int64_t num_experts() const;
    int64_t hidden_size() const;
    int64_t intermediate_size() const;
    /// The kernels that would run for an expert that gets this many tokens, a line for each projection.
    std::string explain(int64_t tokens) const;
    /// Of the cache that the experts stream through, for all its layers. Nothing if they are all in memory.
    std::optional<CacheStats> cache_stats() const;

  private:
    friend class Layer;
    /// y = base + the experts' sum. `base` is [tokens, hidden], or null.
    void add_to(const float* base, ConstMatrix x, ConstMatrix ids, ConstMatrix weights, Matrix y,
                const CallOptions& call) const;
    void check_mask(std::span<const uint8_t> mask) const;
    bool streams() const;

    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
