#include "moeq/router.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/staging.hpp"
#include "support/stopwatch.hpp"

namespace moeq {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// The best `capacity` of the keys offered, best first. An earlier offer wins a tie, and NaN loses to everything.
class TopK {
  public:
    explicit TopK(int capacity) : capacity_(capacity) {}

    void offer(float key, int32_t id) {
        if (size_ == capacity_ && !beats(key, keys_[size_ - 1])) return;
        int place = size_ < capacity_ ? size_++ : size_ - 1;
        for (; place > 0 && beats(key, keys_[place - 1]); --place) {
            keys_[place] = keys_[place - 1];
            ids_[place] = ids_[place - 1];
        }
        keys_[place] = key;
        ids_[place] = id;
    }
    std::span<int32_t> ids() { return {ids_, static_cast<size_t>(size_)}; }
    std::span<const float> keys() const { return {keys_, static_cast<size_t>(size_)}; }

  private:
    static bool beats(float key, float other) { return !(key <= other) && !std::isnan(key); }

    int capacity_;
    int size_ = 0;
    float keys_[kMaxTopK];
    int32_t ids_[kMaxTopK];
};

/// One token's logits and their scores.
class Scores {
  public:
    /// A softmax's denominator costs an exponential for each expert, and cancels when the scores are normalized.
    Scores(Scoring scoring, std::span<const float> logits, bool up_to_a_factor) : scoring_(scoring), logits_(logits) {
        if (scoring != Scoring::softmax) return;

        for (const float logit : logits) {
            largest_ = std::max(largest_, logit);
            spoiled_ |= std::isnan(logit);
        }
        double sum = 0;
        for (size_t e = 0; e < logits.size() && !up_to_a_factor; ++e) sum += std::isnan(logits[e]) ? 0 : (*this)[e];
        if (!up_to_a_factor) factor_ = 1 / sum;
    }

    /// A NaN makes all of a softmax NaN. The scores leave it out, so that the other experts still rank.
    bool spoiled() const { return spoiled_; }

    /// In double, which keeps the ratios of scores too small for a float.
    double operator[](size_t expert) const {
        const double z = logits_[expert];
        switch (scoring_) {
            case Scoring::softmax: return factor_ * (z == largest_ ? 1 : std::exp(z - largest_));
            case Scoring::sigmoid: return 1 / (1 + std::exp(-z));
            case Scoring::sqrt_softplus: break;
        }
        return std::sqrt(std::max(z, 0.0) + std::log1p(std::exp(-std::abs(z))));
    }

  private:
    Scoring scoring_;
    std::span<const float> logits_;
    float largest_ = -kInfinity;
    double factor_ = 1;
    bool spoiled_ = false;
};

/// The best `top_k` keys of the best groups.
TopK select(const RouterConfig& config, std::span<const float> keys) {
    const auto group_size = static_cast<int32_t>(keys.size() / config.groups);
    const auto offer_group = [&](TopK& best, int32_t group) {
        for (int32_t e = group * group_size; e < (group + 1) * group_size; ++e) best.offer(keys[e], e);
    };
    TopK chosen(config.top_k);
    if (config.top_groups == config.groups) {
        for (int32_t group = 0; group < config.groups; ++group) offer_group(chosen, group);
        return chosen;
    }
    TopK groups(config.top_groups);
    for (int32_t group = 0; group < config.groups; ++group) {
        TopK leaders(config.group_scoring == GroupScoring::top2_sum ? 2 : 1);
        offer_group(leaders, group);
        float sum = 0;
        for (const float key : leaders.keys()) sum += key;
        groups.offer(sum, group);
    }
    std::sort(groups.ids().begin(), groups.ids().end());
    for (const int32_t group : groups.ids()) offer_group(chosen, group);
    return chosen;
}

void write_weights(const RouterConfig& config, const Scores& scores, std::span<const int32_t> ids,
                   const Matrix& weights) {
    double chosen[kMaxTopK];
    double sum = 0;
    for (int k = 0; k < config.top_k; ++k) sum += chosen[k] = ids[k] >= 0 ? scores[ids[k]] : 0;
    double divisor = config.normalize && sum != 0 ? sum : 1;
    if (scores.spoiled()) divisor = std::nan("");
    for (int k = 0; k < config.top_k; ++k)
        set_float(weights, 0, k, static_cast<float>(chosen[k] / divisor * config.scale));
}

/// `keys` has room for a float for each expert.
void route_token(const RouterConfig& config, std::span<float> logits, const Matrix& ids, const Matrix& weights,
                 float* keys) {
    // Scores rise with logits, so unless they are added to something the logits rank the experts.
    const bool ranks_scores = !config.bias.empty() || config.top_groups < config.groups;
    const Scores scores(config.scoring, logits, config.normalize && !ranks_scores);
    for (size_t e = 0; e < logits.size() && ranks_scores; ++e) {
        keys[e] = static_cast<float>(scores[e]) + (config.bias.empty() ? 0 : config.bias[e]);
    }
    TopK chosen = select(config, ranks_scores ? std::span(keys, logits.size()) : logits);
    for (int k = 0; k < config.top_k; ++k) set_integer(ids, 0, k, chosen.ids()[k]);
    write_weights(config, scores, chosen.ids(), weights);
}

/// Calls `visit(token, its logits in f32, room for as many floats)`, in parallel.
template <class Visit>
void for_each_token(cpu::Device& device, const ConstMatrix& logits, Visit visit) {
    constexpr int64_t kLogitsPerWorker = 4096;
    const int workers = device.workers_for(std::min(logits.rows, logits.rows * logits.cols / kLogitsPerWorker));
    const int64_t stride = round_up(2 * logits.cols, 16);
    float* work = nullptr;
    const ScratchPool::Lease lease(device.scratch,
                                   [&](Carver& carver) { work = carver.take<float>(workers * stride); });
    device.run(workers, [&](int worker) {
        const std::span row(work + worker * stride, logits.cols);
        for (int64_t t = logits.rows * worker / workers; t < logits.rows * (worker + 1) / workers; ++t) {
            for (int64_t e = 0; e < logits.cols; ++e) row[e] = float_at(logits, t, e);
            visit(t, row, row.data() + row.size());
        }
    });
}

void check_config(const RouterConfig& c) {
    require(c.top_k >= 1 && c.top_k <= kMaxTopK, "top_k must be from 1 to ", kMaxTopK, ", not ", c.top_k);
    require(c.scoring >= Scoring::softmax && c.scoring <= Scoring::sqrt_softplus, "scoring is unknown");
    require(c.group_scoring == GroupScoring::top2_sum || c.group_scoring == GroupScoring::max,
            "group_scoring is unknown");
    require(c.groups >= 1, "groups must be positive, not ", c.groups);
    require(c.top_groups >= 1 && c.top_groups <= std::min(c.groups, kMaxTopK), "top_groups must be from 1 to ",
            std::min(c.groups, kMaxTopK), ", not ", c.top_groups);
    require(std::isfinite(c.scale), "scale must be finite");
    require(std::none_of(c.bias.begin(), c.bias.end(), [](float value) { return std::isnan(value); }),
            "bias has a NaN");
}

void check_expert_count(const RouterConfig& c, int64_t experts) {
    require(experts <= INT32_MAX, "logits has too many columns: ", experts);
    require(c.bias.empty() || std::ssize(c.bias) == experts, "bias has ", c.bias.size(), " values, and logits has ",
            experts, " experts");
    require(experts % c.groups == 0, "groups is ", c.groups, ", which does not divide ", experts, " experts");
    const int64_t candidates = experts / c.groups * c.top_groups;
    require(c.top_k <= candidates, "top_k is ", c.top_k, ", and there are ", candidates, " experts to choose from");
}

void check_arrays(const RouterConfig& config, ConstMatrix logits, ConstMatrix ids, Matrix weights) {
    check_floats("logits", logits, kAny, kAny);
    check_expert_count(config, logits.cols);
    check_integers("ids", ids, logits.rows, config.top_k);
    check_floats("weights", weights, logits.rows, config.top_k);
    check_overlap("weights", weights, "logits", logits);
}

}  // namespace

void check_routing(const RouterConfig& config, int64_t experts) {
    check_config(config);
    check_expert_count(config, experts);
}

struct Router::State {
    RouterConfig config;
    Context context;
    gpu::Device* gpu = context.state().gpu.get();
    std::shared_ptr<void> bias_on_gpu = gpu != nullptr ? gpu->upload(std::as_bytes(std::span(config.bias))) : nullptr;

    void run_on_gpu(Staging& staging, const ConstMatrix& logits, const Matrix& ids, bool ids_are_given,
                    const Matrix& weights, const CallOptions& call) const {
        gpu->route(config, static_cast<const float*>(bias_on_gpu.get()), staging.input("logits", logits), ids,
                   ids_are_given, staging.output("weights", weights), call);
        staging.finish();
    }
};

Router::Router(RouterConfig config, const Options& options) : state_(new State{std::move(config), options.context}) {
    check_config(state_->config);
}

void Router::operator()(ConstMatrix logits, Matrix ids, Matrix weights, const CallOptions& call) const {
    Stopwatch watch(call.times);
    Staging staging(state_->gpu, call);
    check_arrays(config(), logits, ids, weights);
    check_overlap("ids", ids, "logits", logits);
    check_apart("ids and weights", ids, weights);
    if (state_->gpu != nullptr)
        return state_->run_on_gpu(staging, logits, staging.output("ids", ids), false, weights, call);

    for_each_token(state_->context.state().cpu, logits, [&](int64_t t, std::span<float> row, float* spare) {
        route_token(config(), row, ids.slice(t, 1), weights.slice(t, 1), spare);
    });
    watch.lap(&StageTimes::route);
}

void Router::weigh(ConstMatrix logits, ConstMatrix ids, Matrix weights, const CallOptions& call) const {
    Stopwatch watch(call.times);
    Staging staging(state_->gpu, call);
    check_arrays(config(), logits, ids, weights);
    check_overlap("weights", weights, "ids", ids);
    if (staging.on_host("ids", ids)) check_ids(ids, logits.cols);
    if (state_->gpu != nullptr) {
        const ConstMatrix given = staging.input("ids", ids);
        const Matrix read_only(const_cast<void*>(given.data), given.dtype, given.rows, given.cols, given.stride);
        return state_->run_on_gpu(staging, logits, read_only, true, weights, call);
    }
    for_each_token(state_->context.state().cpu, logits, [&](int64_t t, std::span<float> row, float* /*spare*/) {
        int32_t given[kMaxTopK];
        for (int k = 0; k < ids.cols; ++k) given[k] = static_cast<int32_t>(integer_at(ids, t, k));
        write_weights(config(), Scores(config().scoring, row, false), std::span(given, ids.cols), weights.slice(t, 1));
    });
    watch.lap(&StageTimes::route);
}

std::string Router::explain(int64_t /*tokens*/) const {
    return concat(state_->gpu != nullptr ? "fused" : "scalar", " scoring and top-", config().top_k,
                  config().top_groups < config().groups ? ", by groups" : "");
}

const RouterConfig& Router::config() const { return state_->config; }

}  // namespace moeq
