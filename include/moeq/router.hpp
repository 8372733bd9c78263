#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "moeq/export.h"
#include "moeq/matrix.hpp"
#include "moeq/options.hpp"

namespace moeq {

inline constexpr int kMaxTopK = 256;

/// How a logit z becomes a score. The values are those of `moeq_scoring`.
enum class Scoring { softmax = 0, sigmoid = 1, sqrt_softplus = 2 };
/// How a group of experts is ranked. The values are those of `moeq_group_scoring`.
enum class GroupScoring { top2_sum = 0, max = 1 };

MOEQ_API Scoring parse_scoring(std::string_view name);
MOEQ_API GroupScoring parse_group_scoring(std::string_view name);

struct RouterConfig {
    int top_k = 0;
    Scoring scoring = Scoring::softmax;
    /// Divides the chosen scores by their sum.
    bool normalize = true;
    /// [experts], added to the scores for selection only.
    std::vector<float> bias = {};
    /// Experts form `groups` runs of consecutive ids, and only the best `top_groups` are chosen from.
    int groups = 1;
    int top_groups = 1;
    GroupScoring group_scoring = GroupScoring::top2_sum;
    /// Multiplies the weights, after normalization.
    float scale = 1;
};

/// Scores logits and picks each token's experts, best first. Ties go to the lower id, and NaN ranks last.
class MOEQ_API Router {
  public:
    explicit Router(RouterConfig config, const Options& options = {});

    /// logits: [tokens, experts]. ids and weights: [tokens, top_k].
    void operator()(ConstMatrix logits, Matrix ids, Matrix weights, const CallOptions& call = {}) const;
    /// The weights of experts that were chosen some other way. An id of -1 gets 0.
    void weigh(ConstMatrix logits, ConstMatrix ids, Matrix weights, const CallOptions& call = {}) const;
    const RouterConfig& config() const;
    /// The kernel that would run.
    std::string explain(int64_t tokens) const;

  private:
    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
