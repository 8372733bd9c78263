#include <numeric>

#include "helpers.hpp"

namespace moeq::test {
namespace {

using validation::tolerance;

class Layers : public OnEveryPath {
  protected:
    static void expect_accurate(const Problem& problem) {
        const std::vector<double> want = problem.reference();
        for (const Options& options : every_setting()) {
            EXPECT_LT(relative_l2(problem.solve(options), want), tolerance(options.precision)) << describe(options);
        }
    }
};
MOEQ_ON_EVERY_PATH(Layers);

TEST_P(Layers, AreAccurateInEveryFormat) {
    for (const Format format : formats()) {
        for (const int64_t tokens : {int64_t{1}, on_cpu() ? unless_cross_built(40, 5) : 3}) {
            SCOPED_TRACE(testing::Message() << format.name() << ", " << tokens << " tokens");
            expect_accurate(Problem(format, kCrossBuilt ? Shape{2, 256, 256} : Shape{6, 256, 512}, tokens,
                                    unless_cross_built(3, 1), rng_));
        }
    }
}

TEST_P(Layers, AreAccurateInEveryPrecision) {
    if (!on_cpu()) GTEST_SKIP() << "Metal multiplies in f16 or f32";
    using enum Precision;
    for (const Format format : {"q4_k", "fp8_block", "nvfp4_hf"}) {
        const Problem problem(format, {6, 256, 512}, unless_cross_built(40, 3), 3, rng_);
        const std::vector<double> want = problem.reference();
        for (const Precision precision : {bf16, f16, fp8, mxfp4, nvfp4}) {
            const Floats y = problem.solve({context(1), precision});
            EXPECT_LT(relative_l2(y, want), tolerance(precision))
                << format.name() << " x " << precision_name(precision);
            EXPECT_EQ(y, problem.solve({context(3), precision}));
        }
    }
}

TEST_P(Layers, MultiplyTheirInputsByInputScales) {
    const Floats factors = gaussian(int64_t{3} * 3 * 96, rng_);
    const auto nth = [&](int n, int count) { return std::span(factors).subspan(size_t{3} * 96 * n, count); };
    for (const Format format : {"nvfp4_hf", "bf16"}) {
        for (const int64_t tokens : {1, 20}) {
            Problem problem(format, {3, 96, 64}, tokens, 2, rng_);
            problem.layer.gate->input_scales = nth(0, 64);  // NOLINT(*-unchecked-optional-access)
            problem.layer.up.input_scales = nth(1, 3 * 64);
            problem.layer.down.input_scales = nth(2, 3 * 96);
            if (on_cpu()) {
                expect_accurate(problem);
            } else {
                EXPECT_ERROR(problem.build({context()}), Status::unsupported, "input_scales");
            }
        }
    }
}

TEST_P(Layers, RotateTheirInputs) {
    const Floats factors = gaussian(int64_t{3} * 128, rng_);
    for (const Format format : {"q4_0", "bf16"}) {
        for (const auto& [tokens, scale_count] : {std::pair{1, 0}, {20, 128}, {20, 3 * 128}}) {
            Problem problem(format, {3, 128, 128}, tokens, 2, rng_);
            // NOLINTNEXTLINE(*-unchecked-optional-access)
            for (Weights* matrix : {&*problem.layer.gate, &problem.layer.up, &problem.layer.down}) {
                matrix->hadamard_block = matrix == &problem.layer.down ? 128 : 64;
                matrix->input_scales = std::span(factors).first(scale_count);
            }
            if (on_cpu()) {
                expect_accurate(problem);
            } else {
                EXPECT_ERROR(problem.build({context()}), Status::unsupported, "hadamard_block");
            }
        }
    }
}

TEST_P(Layers, F16PrecisionSurvivesValuesPastItsRange) {
    Problem problem("q8_0", {2, 64, 64}, 5, 2, rng_);
    for (float& value : problem.x) value *= 1e5F;
    EXPECT_LT(relative_l2(problem.solve({context(), Precision::f16}), problem.reference()), tolerance(Precision::f16));
}

TEST_P(Layers, TakeADifferentFormatForEachProjection) {
    const std::vector<Format> all = formats();
    for (size_t i = 0; i < all.size(); ++i) {
        SCOPED_TRACE(all[i].name());
        expect_accurate(Problem(all[i], all[(i + 3) % all.size()], all[(i + 7) % all.size()],
                                {unless_cross_built(3, 2), 256, 256}, unless_cross_built(9, 2), 2, rng_));
    }
}

TEST_P(Layers, ApplyEveryActivationWithBiasesAndWithoutAGate) {
    std::vector<Activation> activations = {{.gate_limit = 0.5F, .up_limit = 1},
                                           {.output_limit = 0.5F},
                                           {.kind = Activation::Kind::situ, .gate_limit = 0.5F, .up_limit = 1}};
    for (const char* name : {"silu", "gelu", "gelu_tanh", "relu", "relu2", "situ", "swiglu_oai"}) {
        activations.push_back(Activation::named(name));
    }
    const Floats biases = gaussian(int64_t{3} * (45 + 45 + 64), rng_);
    const std::span all(biases);
    for (const Activation& activation : activations) {
        for (const int variant : {0, 1, 2}) {
            SCOPED_TRACE(testing::Message() << "kind " << static_cast<int>(activation.kind) << ", variant " << variant);
            Problem problem("q8_0", "q4_0", "f16", {3, 45, 64}, 20, 2, rng_);
            problem.layer.experts = {activation, all.first(135), all.subspan(135, 135), all.last(192), variant == 1};
            if (variant == 2) {
                problem.layer.gate.reset();
                problem.layer.experts.gate_bias = {};
            }
            expect_accurate(problem);
        }
    }
}

TEST_P(Layers, ActivationsHoldOverTheWholeRange) {
    Floats x = {0, 1e-30F, -1e-30F, 1e18F, -1e18F};
    for (int i = -2000; i <= 2000; ++i) x.push_back(static_cast<float>(i) / 16);
    const Weights one = f32_weights({1, 1, 1}, {1});
    for (const char* name : {"silu", "gelu", "gelu_tanh", "relu", "relu2", "situ"}) {
        LayerWeights layer{.up = one, .down = one, .experts = {Activation::named(name)}};
        if (layer.experts.activation.kind == Activation::Kind::situ) layer.experts.activation.gate_limit = 4;
        const Ids ids(x.size());
        const Floats weights(x.size(), 1);
        const Floats got =
            run(Experts(std::nullopt, one, one, layer.experts, {context(), Precision::f32}), x, ids, weights);
        const std::vector<double> want = validation::reference_experts(layer, x, ids, doubles(weights));
        for (size_t i = 0; i < x.size(); ++i) {
            ASSERT_NEAR(got[i], want[i], 1e-6 * std::max<double>(std::abs(want[i]), std::min(std::abs(x[i]), 1.0F)))
                << name << " of " << x[i];
        }
    }
}

TEST_P(Layers, GiveTheSameBitsForAnyThreadCount) {
    if (!on_cpu()) GTEST_SKIP() << "a GPU does not use the threads";
    for (const int64_t tokens : {int64_t{1}, int64_t{30}, unless_cross_built(300, 70)}) {
        const Problem problem("q4_k", "q4_k", "q5_0", {8, 96, 512}, tokens, 4, rng_);
        const auto want = bits_of(problem.solve({context(1)}));
        for (const int threads : {2, 3, 8, 33})
            EXPECT_TRUE(bits_of(problem.solve({context(threads)})) == want) << threads;
    }
}

TEST_P(Layers, GiveATokenTheSameBitsInAnyBatchIfAsked) {
    constexpr int64_t kTokens = unless_cross_built(21, 5);
    for (const Format format : formats()) {
        const Problem problem(format, {unless_cross_built(4, 2), 256, 256}, kTokens, 2, rng_);
        for (Options options : every_setting()) {
            if (options.kernel != Kernel::automatic) continue;
            options.batch_invariant = true;
            const Experts experts = problem.build(options);
            Floats alone = nans(std::ssize(problem.x));
            for (int64_t t = 0; t < kTokens; ++t) {
                experts(rows_of(problem.x, 256).slice(t, 1), rows_of(problem.ids, 2).slice(t, 1),
                        rows_of(problem.weights, 2).slice(t, 1), rows_of(alone, 256).slice(t, 1));
            }
            EXPECT_TRUE(bits_of(alone) == bits_of(run(experts, problem.x, problem.ids, problem.weights)))
                << format.name() << ", " << describe(options);
        }
    }
}

TEST_P(Layers, RunLongInputsInChunksAndInPlace) {
    const Problem problem("q4_0", {5, 32, 64}, 5000, 2, rng_);
    Floats rows = problem.x;
    problem.build({context()})(rows_of(rows, 64), rows_of(problem.ids, 2), rows_of(problem.weights, 2),
                               rows_of(rows, 64));
    EXPECT_LT(relative_l2(rows, problem.reference()), 2e-2);
    EXPECT_TRUE(rows == problem.solve({context()}));
}

TEST_P(Layers, TakeThousandsOfExpertsAndSixtyFourSlots) {
    const Problem problem("q8_0", {4096, 32, 32}, 3, 64, rng_);
    EXPECT_LT(relative_l2(problem.solve({context()}), problem.reference()), 2e-2);
}

TEST_P(Layers, TakeNoTokensAndNoSlots) {
    const Experts experts = Problem("q8_0", {2, 32, 32}, 1, 1, rng_).build({context()});
    const Floats x(32, 1);
    Floats y = nans(32);
    experts({nullptr, DType::f32, 0, 32}, {nullptr, DType::i32, 0, 2}, {nullptr, DType::f32, 0, 2},
            {nullptr, DType::f32, 0, 32});
    experts(rows_of(x, 32), {nullptr, DType::i32, 1, 0}, {nullptr, DType::f32, 1, 0}, rows_of(y, 32));
    EXPECT_THAT(y, testing::Each(0));
}

TEST_P(Layers, ReadStridedSeparateAndPackedExpertsAlike) {
    const Problem problem("q4_0", {3, 32, 64}, 7, 2, rng_);
    const Floats want = problem.solve({context()});
    std::vector<std::byte> fused(1);  // and off any alignment
    for (int64_t e = 0; e < 3; ++e) {
        for (const Weights& w : {problem.layer.gate.value_or(Weights{}), problem.layer.up}) {
            fused.insert(fused.end(), w.expert(e).begin(), w.expert(e).end());
        }
    }
    const int64_t half = std::ssize(problem.layer.up.expert(0));
    const Weights gate{"q4_0", {3, 32, 64}, std::span(fused).subspan(1), 2 * half};
    Weights up{"q4_0", {3, 32, 64}};
    for (int64_t e = 0; e < 3; ++e) up.expert_data.emplace_back(&fused[1 + (2 * e + 1) * half], half);
    for (const bool repack : {true, !on_cpu()}) {
        const Experts experts(gate, up, problem.layer.down.pack(), {}, {.context = context(), .repack = repack});
        EXPECT_EQ(run(experts, problem.x, problem.ids, problem.weights), want);
    }
}

TEST_P(Layers, AWholeBlockRoutesAsFloat64Does) {
    for (const bool normalize : {true, false}) {
        Problem problem("q8_0", {9, 32, 96}, 2100, 3, rng_);
        problem.layer.routing.normalize = normalize;
        const Layer layer(problem.layer, {context(), Precision::f32});
        const ConstMatrix x = rows_of(problem.x, 96);
        layer.route(x, rows_of(problem.ids, 3), rows_of(problem.weights, 3));
        EXPECT_LT(relative_l2(problem.weights, validation::reference_routing(problem.layer, problem.x, problem.ids)),
                  1e-6);
        Floats y = nans(std::ssize(problem.x));
        StageTimes times;
        layer(x, rows_of(y, 96), {.times = &times});
        EXPECT_LT(relative_l2(y, problem.reference()), 1e-5);
        EXPECT_THAT((std::vector{times.route, times.plan, times.quantize, times.gate_up, times.down}),
                    testing::Each(testing::Gt(0)));

        std::swap(problem.ids[0], problem.ids[2]);
        EXPECT_TRUE(std::isnan(validation::reference_routing(problem.layer, problem.x, problem.ids)[0]));
    }
}

}  // namespace
}  // namespace moeq::test
