// tests/python/test_router.py compares every rule with NumPy on random logits.

#include <numeric>

#include "helpers.hpp"

namespace moeq::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

class Routing : public OnEveryPath {
  protected:
    /// Routes one token, and checks that 64 copies of it go the same way.
    static std::pair<Ids, Floats> route(const RouterConfig& config, const Floats& logits);
};
// A router is the same on all paths of a device.
INSTANTIATE_TEST_SUITE_P(Path, Routing, testing::Values(paths().back()), [](const auto& path) { return path.param; });

std::pair<Ids, Floats> Routing::route(const RouterConfig& config, const Floats& logits) {
    std::pair<Ids, Floats> alone;
    for (const int64_t tokens : {1, 64}) {
        Floats all;
        for (int64_t t = 0; t < tokens; ++t) all.insert(all.end(), logits.begin(), logits.end());
        Ids ids(tokens * config.top_k, -7);
        Floats weights = nans(std::ssize(ids));
        Router(config, {context(3)})(rows_of(all, std::ssize(logits)), rows_of(ids, config.top_k),
                                     rows_of(weights, config.top_k));
        if (tokens == 1) alone = {ids, weights};
        for (size_t i = 0; i < ids.size(); ++i) {
            EXPECT_EQ(ids[i], alone.first[i % config.top_k]);
            EXPECT_THAT(weights[i], testing::NanSensitiveFloatEq(alone.second[i % config.top_k]));
        }
    }
    return alone;
}

TEST_P(Routing, BadLogitsGiveTheLowestIds) {
    for (const Scoring scoring : {Scoring::softmax, Scoring::sigmoid, Scoring::sqrt_softplus}) {
        for (const float logit : {std::nanf(""), -kInfinity, 0.25F}) {
            const auto [ids, weights] = route({.top_k = 8, .scoring = scoring}, Floats(128, logit));
            EXPECT_THAT(ids, ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
            EXPECT_EQ(std::isnan(weights[0]), std::isnan(logit));
            if (std::isfinite(logit)) {
                EXPECT_THAT(weights, Each(0.125F));
            }
        }
    }
}

TEST_P(Routing, NanRanksLastAndSpoilsASoftmax) {
    const auto [ids, weights] = route({.top_k = 3}, {std::nanf(""), -kInfinity, 1, 2});
    EXPECT_THAT(ids, ElementsAre(3, 2, 1));
    EXPECT_THAT(weights, Each(testing::IsNan()));
    EXPECT_THAT(route({.top_k = 2, .bias = Floats(4)}, {0, std::nanf(""), 1, 2}).first, ElementsAre(3, 2));
}

TEST_P(Routing, ExtremeLogitsKeepTheirRatios) {
    EXPECT_THAT(route({.top_k = 2}, {-1e30F, 1e30F, 0}).second, ElementsAre(1, 0));
    EXPECT_THAT(route({.top_k = 2}, {0, kInfinity}).second, ElementsAre(1, 0));
    const auto [ids, weights] = route({.top_k = 2, .scoring = Scoring::sigmoid}, {-201, -200, -300});
    EXPECT_THAT(ids, ElementsAre(1, 0));
    EXPECT_FLOAT_EQ(weights[0], 1 / (1 + std::exp(-1.0F)));
}

TEST_P(Routing, LosingGroupsAreOutNotZero) {
    const RouterConfig config{.top_k = 2,
                              .scoring = Scoring::sigmoid,
                              .bias = {-1, -1.1F, -1.2F, -1.3F, -2, -2, -2, -2},
                              .groups = 2,
                              .top_groups = 1};
    const auto [ids, weights] = route(config, Floats(8, 0));
    EXPECT_THAT(ids, ElementsAre(0, 1));
    EXPECT_THAT(weights, Each(FloatEq(0.5F)));
}

TEST_P(Routing, HasNoBuiltInLimits) {
    for (const int experts : {3, 160, 257, 512, 1025, 4096}) {
        Floats logits(experts);
        for (int e = 0; e < experts; ++e) logits[e] = static_cast<float>(e) / static_cast<float>(experts);
        for (const int top_k : {1, 3, 5, 10, 64}) {
            if (top_k > experts) continue;
            Ids want(top_k);
            std::iota(want.rbegin(), want.rend(), experts - top_k);
            EXPECT_EQ(route({.top_k = top_k}, logits).first, want);
        }
    }
}

TEST_P(Routing, NamesWhatIsWrong) {
    const Floats logits(6);
    EXPECT_INVALID(route({.top_k = 0}, logits), "top_k");
    EXPECT_INVALID(route({.top_k = 7}, logits), "top_k is 7");
    EXPECT_INVALID(route({.top_k = 4, .groups = 2}, logits), "3 experts to choose from");
    EXPECT_INVALID(route({.top_k = 1, .groups = 4}, logits), "groups is 4");
    EXPECT_INVALID(route({.top_k = 1, .groups = 2, .top_groups = 3}, logits), "top_groups");
    EXPECT_INVALID(route({.top_k = 1, .bias = {1, 2}}, logits), "bias has 2");
}

}  // namespace
}  // namespace moeq::test
