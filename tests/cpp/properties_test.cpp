// Layers drawn at random from fixed seeds: any formats, shape, routing, threads and partitions.

#include <algorithm>
#include <numeric>

#include "helpers.hpp"
#include "support/arithmetic.hpp"

namespace moeq::test {
namespace {

class AnyLayer : public OnEveryPath {
  protected:
    int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(rng_() % (most - least + 1)); }
    template <class T>
    T one_of(const std::vector<T>& choices) {
        return choices[rng_() % choices.size()];
    }

    Problem draw_problem() {
        const Format gate = one_of(formats()), up = between(0, 1) == 0 ? gate : one_of(formats()),
                     down = one_of(formats());
        const int64_t hidden = round_up(between(40, 300), std::lcm(gate.block_cols(), up.block_cols()));
        const int64_t inner = round_up(between(40, 200), down.block_cols());
        const int64_t experts = one_of<int64_t>({1, 2, 5, 19}), tokens = one_of<int64_t>({1, 2, 7, 33, 90});
        Problem problem(gate, up, down, {experts, inner, hidden}, tokens,
                        static_cast<int>(between(1, std::min<int64_t>(experts, 3))), rng_);
        // Distinct experts, or any with repeats and empty slots, or all to the last.
        const int64_t routing = between(0, 2);
        for (size_t slot = 1; slot < problem.ids.size() && routing != 0; ++slot) {
            problem.ids[slot] = static_cast<int32_t>(routing == 1 ? between(-1, experts - 1) : experts - 1);
        }
        problem.layer.experts = {.activation = Activation::named(one_of<const char*>({"silu", "gelu", "swiglu_oai"})),
                                 .weight_before_expert = between(0, 3) == 0};
        if (between(0, 3) == 0) problem.layer.gate.reset();
        return problem;
    }

    Options draw_options() {
        return {.context = Context({.threads = static_cast<int>(between(1, 7)),
                                    .partitions = static_cast<int>(between(1, 5)),
                                    .isa = GetParam()}),
                .precision = one_of<Precision>({Precision::automatic, Precision::f32}),
                .kernel = one_of<Kernel>({Kernel::automatic, Kernel::matvec, Kernel::gemm}),
                .batch_invariant = between(0, 1) == 0,
                .repack = between(0, 1) == 0};
    }
};
MOEQ_ON_EVERY_PATH(AnyLayer);

TEST_P(AnyLayer, IsAccurateAndKeepsItsBitsWhereThatIsPromised) {
    for (int64_t seed = 0; seed < unless_cross_built(60, 4); ++seed) {
        rng_.seed(seed * 1000 + GetParam().size());
        Problem problem = draw_problem();
        const Options options = draw_options();
        SCOPED_TRACE(testing::Message() << "seed " << seed << ", " << describe(options));
        const Experts experts = problem.build(options);
        const Floats y = run(experts, problem.x, problem.ids, problem.weights);
        const Precision used = validation::precision_in(experts.explain(1) + experts.explain(99));
        ASSERT_LT(relative_l2(y, problem.reference()), validation::tolerance(used));

        Options alone = options;
        alone.context = Context({.threads = 1, .partitions = 1, .isa = GetParam()});
        ASSERT_TRUE(bits_of(problem.solve(alone)) == bits_of(y));

        // Doubling the routing weights doubles the output exactly.
        if (!problem.layer.experts.weight_before_expert) {
            Floats doubled = problem.weights, want = y;
            for (Floats* values : {&doubled, &want}) std::ranges::for_each(*values, [](float& value) { value *= 2; });
            ASSERT_TRUE(run(experts, problem.x, problem.ids, doubled) == want);
        }
        if (!options.batch_invariant) continue;
        const int64_t hidden = experts.hidden_size(), slots = std::ssize(problem.ids) * hidden / std::ssize(y);
        const int64_t token = between(0, std::ssize(y) / hidden - 1);
        Floats row = nans(hidden);
        experts(rows_of(problem.x, hidden).slice(token, 1), rows_of(problem.ids, slots).slice(token, 1),
                rows_of(problem.weights, slots).slice(token, 1), rows_of(row, hidden));
        ASSERT_TRUE(std::ranges::equal(row, std::span(y).subspan(token * hidden, hidden)));
    }
}

}  // namespace
}  // namespace moeq::test
