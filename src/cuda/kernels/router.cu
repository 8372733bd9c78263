// Scores, groups, top-k and weights in one kernel, with the rules of moe/router.cpp. A warp takes one token.

#include <cmath>

#include "cuda/kernels.hpp"
#include "cuda/kernels/matrices.hpp"

namespace moeq::cuda {
namespace {

/// A key and its index as one number, larger for better: NaN is the worst, and the lower index wins a tie. Never 0.
using Rank = unsigned long long;
constexpr Rank kAboveAll = ~Rank{0};

MOEQ_DEVICE Rank rank_of(float key, int index) {
    const auto bits = std::bit_cast<uint32_t>(key + 0.0F);  // -0 is 0
    const uint32_t ordered = key != key ? 0 : (bits >> 31 != 0 ? ~bits : bits | 0x80000000);
    return Rank{ordered} << 32 | ~static_cast<uint32_t>(index);
}
MOEQ_DEVICE int index_in(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

/// The warp's best below `last`, among the first `count` keys for which `eligible` holds.
MOEQ_DEVICE Rank next_best(const float* keys, int count, Rank last, auto eligible) {
    Rank best = 0;
    for (int i = lane_index(); i < count; i += kWarpLanes) {
        const Rank rank = rank_of(keys[i], i);
        if (rank < last && rank > best && eligible(i)) best = rank;
    }
    return largest_over(best);
}

class Scores {
  public:
    MOEQ_DEVICE Scores(const RouteJob& job, int token, bool up_to_a_factor) : job_(job), token_(token) {
        if (job.scoring != Scoring::softmax) return;
        bool spoiled = false;
        for (int e = lane_index(); e < job.logits.cols; e += kWarpLanes) {
            largest_ = larger(largest_, logit(e));
            spoiled |= logit(e) != logit(e);
        }
        largest_ = largest_over(largest_);
        spoiled_ = ballot(spoiled) != 0;
        if (up_to_a_factor) return;
        double sum = 0;
        for (int e = lane_index(); e < job.logits.cols; e += kWarpLanes) sum += logit(e) == logit(e) ? (*this)[e] : 0;
        factor_ = 1 / sum_over(sum);
    }

    MOEQ_DEVICE bool spoiled() const { return spoiled_; }
    MOEQ_DEVICE float logit(int expert) const { return read_float(job_.logits, token_, expert); }
    MOEQ_DEVICE double operator[](int expert) const {
        const double z = logit(expert);
        if (job_.scoring == Scoring::softmax) return factor_ * (z == largest_ ? 1 : exp(z - largest_));
        if (job_.scoring == Scoring::sigmoid) return 1 / (1 + exp(-z));
        return sqrt(larger(z, 0.0) + log1p(exp(-fabs(z))));
    }

  private:
    const RouteJob& job_;
    int token_;
    float largest_ = -std::numeric_limits<float>::infinity();
    double factor_ = 1;
    bool spoiled_ = false;
};

MOEQ_DEVICE float group_key(const RouteJob& job, const float* keys, int size) {
    Rank first = 0, second = 0;
    for (int i = 0; i < size; ++i) {
        const Rank rank = rank_of(keys[i], i);
        second = larger(second, smaller(first, rank));
        first = larger(first, rank);
    }
    const bool two = job.group_scoring == GroupScoring::top2_sum && size > 1;
    return keys[index_in(first)] + (two ? keys[index_in(second)] : 0);
}

MOEQ_DEVICE void choose(const RouteJob& job, const Scores& scores, bool ranks_scores, float* keys, int* chosen) {
    const int experts = static_cast<int>(job.logits.cols);
    for (int e = lane_index(); e < experts; e += kWarpLanes) {
        keys[e] =
            ranks_scores ? static_cast<float>(scores[e]) + (job.bias != nullptr ? job.bias[e] : 0) : scores.logit(e);
    }
    const int size = experts / job.groups;
    float* group_keys = keys + experts;
    const bool by_groups = job.top_groups < job.groups;
    Rank worst_group = kAboveAll;
    if (by_groups) {
        sync_warp();
        for (int g = lane_index(); g < job.groups; g += kWarpLanes)
            group_keys[g] = group_key(job, keys + g * size, size);
        sync_warp();
        for (int i = 0; i < job.top_groups; ++i) {
            worst_group = next_best(group_keys, job.groups, worst_group, [](int /*group*/) { return true; });
        }
    }
    Rank last = kAboveAll;
    for (int k = 0; k < job.top_k; ++k) {
        last = next_best(keys, experts, last,
                         [&](int e) { return !by_groups || rank_of(group_keys[e / size], e / size) >= worst_group; });
        if (lane_index() == k % kWarpLanes) chosen[k] = index_in(last);
    }
}

MOEQ_KERNEL(kRouteWarps* kWarpLanes, 1) route(MOEQ_JOB RouteJob job) {
    wait_for_earlier_kernels();
    const int token = block_index() * block_warps() + warp_index();
    if (token >= job.logits.rows) return;
    // Element k of these belongs to lane k % 32.
    double* chosen_scores = &at<double>(shared_memory()) + warp_index() * kMaxTopK;
    int* chosen = &at<int>(shared_memory() + kRouteWarps * kMaxTopK * sizeof(double)) + warp_index() * kMaxTopK;

    const bool ranks_scores = job.bias != nullptr || job.top_groups < job.groups;
    const Scores scores(job, token, job.normalize && !ranks_scores && !job.ids_are_given);
    if (!job.ids_are_given)
        choose(job, scores, ranks_scores, job.keys + token * (job.logits.cols + job.groups), chosen);
    double sum = 0;
    for (int k = lane_index(); k < job.top_k; k += kWarpLanes) {
        const int64_t id =
            job.ids_are_given ? read_integer(job.ids.data, job.ids.dtype, token * job.ids.stride + k) : chosen[k];
        if (id < -1 || id >= job.logits.cols) *job.bad_id = 1;
        sum += chosen_scores[k] = id >= 0 && id < job.logits.cols ? scores[static_cast<int>(id)] : 0;
    }
    sum = sum_over(sum);
    sync_warp();  // the outputs may be where the logits are
    double divisor = job.normalize && sum != 0 ? sum : 1;
    if (scores.spoiled()) divisor = std::numeric_limits<double>::quiet_NaN();
    for (int k = lane_index(); k < job.top_k; k += kWarpLanes) {
        if (!job.ids_are_given) write_integer(job.ids, token, k, chosen[k]);
        write_float(job.weights, token, k, static_cast<float>(chosen_scores[k] / divisor * job.scale));
    }
}

/// A block for each token.
MOEQ_KERNEL(128, 1) prepare_routing(MOEQ_JOB PrepareRoutingJob job) {
    wait_for_earlier_kernels();
    const int64_t token = block_index();
    for (int e = thread_index(); e < job.logits.cols && job.bias != nullptr; e += block_threads()) {
        static_cast<float*>(job.logits.data)[token * job.logits.stride + e] += job.bias[e];
    }
    if (job.table == nullptr) return;
    const int64_t id = read_integer(job.token_ids.data, job.token_ids.dtype, token * job.token_ids.stride);
    const bool known = id >= 0 && id < job.vocabulary;
    if (!known) *job.bad_id = 1;
    sync_block();  // the ids may be where the token's id is
    for (int k = thread_index(); k < job.ids.cols; k += block_threads()) {
        write_integer(job.ids, token, k, known ? job.table[id * job.ids.cols + k] : -1);
    }
}

MOEQ_KERNEL(128, 1) map_ids(MOEQ_JOB MapIdsJob job) {
    wait_for_earlier_kernels();
    const int64_t slot = int64_t{block_index()} * block_threads() + thread_index();
    const int64_t token = slot / job.ids.cols;
    if (token >= job.ids.rows) return;
    const int64_t id = read_integer(job.ids.data, job.ids.dtype, token * job.ids.stride + slot % job.ids.cols);
    const bool known = id >= 0 && id < job.table.cols;
    if (!known && id != -1) *job.bad_id = 1;
    static_cast<int32_t*>(job.mapped.data)[slot] = known ? static_cast<const int32_t*>(job.table.data)[id] : -1;
}

MOEQ_KERNEL(128, 1) route_to_shared(MOEQ_JOB SharedRoutingJob job) {
    wait_for_earlier_kernels();
    const int token = block_index() * block_threads() + thread_index();
    if (token >= job.tokens) return;
    job.ids[token] = 0;
    job.weights[token] = job.gated ? 1 / (1 + expf(-job.weights[token])) : 1;
}

}  // namespace

KernelOf<RouteJob> route_kernel() { return route; }
KernelOf<PrepareRoutingJob> prepare_routing_kernel() { return prepare_routing; }
KernelOf<MapIdsJob> map_ids_kernel() { return map_ids; }
KernelOf<SharedRoutingJob> shared_routing_kernel() { return route_to_shared; }

}  // namespace moeq::cuda
