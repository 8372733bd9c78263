#include "helpers.hpp"

namespace moeq::test {
namespace {

class Placement : public OnEveryPath {};
INSTANTIATE_TEST_SUITE_P(Path, Placement, testing::Values(paths().back()), [](const auto& path) { return path.param; });

/// With everything that is stored for each expert.
struct Rich : Problem {
    Floats biases[3], factors = {1, 2, 3, 4, 5, 6};
    std::vector<uint8_t> zeros = std::vector<uint8_t>(size_t{6} * 64 * 2);
    Ids groups = Ids(size_t{6} * 256);

    explicit Rich(int64_t tokens, Rng& rng) : Problem("fp8_block", "int4", "q4_0", {6, 64, 256}, tokens, 3, rng) {
        layer.experts = {{},
                         biases[0] = gaussian(int64_t{6} * 64, rng),
                         biases[1] = gaussian(int64_t{6} * 64, rng),
                         biases[2] = gaussian(int64_t{6} * 256, rng)};
        for (uint8_t& zero : zeros) zero = rng() % 16;
        for (int32_t& group : groups) group = static_cast<int32_t>(rng() % 2);
        layer.up.zero_points = zeros;
        layer.up.group_index = groups;
        layer.down.expert_scales = factors;
    }
};

TEST_P(Placement, AMapRenamesRepeatsAndDropsExperts) {
    for (const Ids& map : {Ids{5, 3, 1, 0, 2, 4}, Ids{4, 1, 4}, Ids{0, 1, 2, 3, 4, 5, 2, 2}}) {
        Rich problem(9, rng_);
        Ids ids = problem.ids;
        for (size_t i = 0; i < ids.size(); ++i) {
            ids[i] = static_cast<int32_t>(rng_() % (map.size() + 1)) - 1;
            problem.ids[i] = ids[i] < 0 ? -1 : map[ids[i]];
        }
        const Options options{context(), Precision::f32};
        ExpertsConfig config = problem.layer.experts;
        config.expert_map = map;
        const LayerWeights& w = problem.layer;
        for (const Operand& up : {Operand(w.up), Operand(w.up.pack(options.context))}) {
            const Experts experts(w.gate, up, w.down, config, options);
            EXPECT_EQ(experts.num_experts(), map.size());
            EXPECT_LT(relative_l2(run(experts, problem.x, ids, problem.weights), problem.reference()), 1e-5);
            EXPECT_INVALID(run(experts, problem.x, Ids(ids.size(), map.size()), problem.weights), "ids[0, 0]");
        }
    }
}

TEST_P(Placement, AMaskEmptiesSlotsAndMayChangeBetweenCalls) {
    const Ids map = {2, 2, 0, 5, 1, 3};
    Rich problem(9, rng_);
    problem.layer.experts.expert_map = map;
    const Experts experts = problem.build({context()});
    std::vector<uint8_t> mask(6);
    for (uint8_t& next : mask) {
        next = 0x80;
        Ids emptied = problem.ids;
        for (int32_t& id : emptied) id = mask[id] != 0 ? -1 : id;
        Floats y = nans(std::ssize(problem.x));
        experts(rows_of(problem.x, 256), rows_of(problem.ids, 3), rows_of(problem.weights, 3), rows_of(y, 256),
                {.mask = mask});
        EXPECT_EQ(bits_of(y), bits_of(run(experts, problem.x, emptied, problem.weights)));
    }
}

TEST_P(Placement, AMaskLeavesTheSharedExpertAlone) {
    Problem problem("q8_0", {4, 32, 64}, 5, 2, rng_);
    const Problem shared("q8_0", {1, 32, 64}, 5, 1, rng_);
    problem.layer.shared = {shared.layer.gate, shared.layer.up, shared.layer.down};
    const Layer layer(problem.layer, {context()});
    const std::vector<uint8_t> all(4, 1);
    Floats y = nans(std::ssize(problem.x));
    layer.submit(rows_of(problem.x, 64), rows_of(y, 64), {.mask = all}).wait();
    EXPECT_EQ(y, run(shared.build({context()}), problem.x, Ids(5), Floats(5, 1)));
}

TEST_P(Placement, NamesWhatIsWrong) {
    Problem problem("q8_0", {4, 32, 64}, 1, 1, rng_);
    const std::vector<uint8_t> three(3);
    Floats y(64);
    const ConstMatrix x = rows_of(problem.x, 64), ids = rows_of(problem.ids, 1);
    EXPECT_INVALID(Layer(problem.layer, {context()})(x, rows_of(y, 64), {.mask = three}), "mask has 3 values");
    EXPECT_INVALID(Linear(problem.layer.up, {context()})(x, ids, {y.data(), 1, 32}, {.mask = three}), "only experts");
    const Ids map = {0, 4};
    problem.layer.experts.expert_map = map;
    EXPECT_INVALID(problem.build({context()}), "expert_map[1] is 4");
    EXPECT_INVALID(Layer(problem.layer, {context()}), "expert_map is set");
    EXPECT_INVALID(problem.layer.up.select(map), "expert 4 is not among");
}

}  // namespace
}  // namespace moeq::test
