#include <thread>

#include "cuda/helpers.hpp"

namespace moeq::test {
namespace {

using validation::tolerance;

class Layers : public OnEveryPath {
  protected:
    static void expect_accurate(const Problem& problem, const Options& options) {
        const Experts experts = problem.build(options);
        const int64_t per_expert = ceil_div(std::ssize(problem.ids), experts.num_experts());
        EXPECT_LT(relative_l2(run(experts, problem.x, problem.ids, problem.weights), problem.reference()),
                  tolerance(validation::precision_in(experts.explain(per_expert))))
            << describe(options);
    }
    static void expect_accurate(const Problem& problem) {
        for (const Options& options : every_setting()) expect_accurate(problem, options);
    }
};
MOEQ_ON_EVERY_PATH(Layers);

TEST_P(Layers, AreAccurateInEveryPrecision) {
    using enum Precision;
    for (const auto& [format, precision] : {std::pair<Format, Precision>{"q4_k", bf16},
                                            {"q8_0", f16},
                                            {"fp8_block", fp8},
                                            {"mxfp4", mxfp4},
                                            {"nvfp4_hf", nvfp4}}) {
        SCOPED_TRACE(format.name());
        expect_accurate(Problem(format, {3, 256, 256}, 9, 2, rng_), {context(), precision});
    }
    // Gate and up read the same tokens, and only one could take them in FP8.
    expect_accurate(Problem("fp8_block", "q4_0", "fp8_block", {2, 64, 128}, 5, 2, rng_), {context(), fp8});
}

TEST_P(Layers, AreAccurateAtFullSize) {
    if (is_emulated()) GTEST_SKIP() << "too slow to emulate";
    for (const Format format : {"q4_k", "iq2_xs", "fp8_block", "f32"}) {
        for (const int64_t tokens : {1, 24, 200, 900}) {
            SCOPED_TRACE(testing::Message() << format.name() << ", " << tokens << " tokens");
            const Problem problem(format, {12, 768, 1024}, tokens, 3, rng_);
            expect_accurate(problem,
                            {context(), format == Format("fp8_block") ? Precision::fp8 : Precision::automatic});
        }
    }
}

TEST_P(Layers, GiveATokenTheSameBitsInAnyBatchIfAsked) {
    const Problem problem("q4_0", {2, 64, 512}, 70, 2, rng_);
    for (Options options : every_setting()) {
        options.batch_invariant = true;
        const Experts experts = problem.build(options);
        const Floats all = run(experts, problem.x, problem.ids, problem.weights);
        Floats alone = nans(512);
        experts(rows_of(problem.x, 512).slice(69, 1), rows_of(problem.ids, 2).slice(69, 1),
                rows_of(problem.weights, 2).slice(69, 1), rows_of(alone, 512));
        EXPECT_EQ(bits_of(alone), bits_of(std::span(all).last(512))) << describe(options);
    }
}

/// Unsplit sums are activated by the product that makes them, unless the routing weights come before the experts.
TEST_P(Layers, ActivateInTheFirstProductAsTheyDoApart) {
    const Floats biases = gaussian(int64_t{2} * 141 * 2, rng_);
    const auto compare = [&](Format format, Format down, Precision precision, int64_t rows, int64_t tokens) {
        Problem problem(format, format, down, {2, rows, 64}, tokens, 2, rng_);
        std::ranges::fill(problem.weights, 1);
        problem.layer.experts = {Activation::named(tokens == 5 ? "gelu_tanh" : "swiglu_oai"),
                                 std::span(biases).first(2 * rows), std::span(biases).last(2 * rows)};
        problem.layer.experts.activation.up_limit = 1;
        const Options unsplit{context(), precision, Kernel::gemm, true};
        expect_accurate(problem, unsplit);
        const Floats together = run(problem.build(unsplit), problem.x, problem.ids, problem.weights);
        problem.layer.experts.weight_before_expert = true;
        EXPECT_EQ(together, run(problem.build(unsplit), problem.x, problem.ids, problem.weights))
            << format.name() << ", " << tokens;
    };
    for (const int64_t tokens : {5, 40, 140}) compare("nvfp4_hf", "f16", Precision::automatic, 141, tokens);
    for (const int64_t tokens : {5, 107}) {
        compare("q4_1", "int4", Precision::int8, 136, tokens);
        compare("fp8_block", "fp8_block", Precision::fp8, 141, tokens);
    }
}

class Calls : public Layers {};
MOEQ_ON_ONE_GPU(Calls);

TEST_P(Calls, AreAccurateInEveryFormatAndMix) {
    const std::vector<Format> all = formats();
    for (size_t i = 0; i < all.size(); ++i) {
        SCOPED_TRACE(all[i].name());
        // The gate is fused only if it is in the format of up.
        expect_accurate(Problem(all[i], all[i - i % 2], "f16", {2, 136, 256}, 8, 2, rng_));
    }
}

TEST_P(Calls, TakeAGateWhoseScalesAreUnlikeThoseOfUp) {
    std::uniform_real_distribution<float> spread(0.005F, 0.02F);
    for (const BlockShape block : {BlockShape{1, 32}, BlockShape{64, 128}}) {
        Problem problem("int4", {2, 136, 256}, 8, 2, rng_);
        Floats scales(2 * ceil_div(int64_t{136}, block.rows) * 256 / block.cols);
        for (float& scale : scales) scale = spread(rng_);
        Weights& gate = problem.layer.gate.emplace(problem.layer.up);
        gate.block = block;
        gate.scales = scales;
        expect_accurate(problem);
    }
}

TEST_P(Calls, ApplyEveryActivationWithBiasesAndWithoutAGate) {
    std::vector<Activation> activations = {{.gate_limit = 0.5F, .up_limit = 1},
                                           {.output_limit = 0.5F},
                                           {.kind = Activation::Kind::situ, .gate_limit = 0.5F, .up_limit = 1}};
    for (const char* name : {"silu", "gelu", "gelu_tanh", "relu", "relu2", "situ", "swiglu_oai"})
        activations.push_back(Activation::named(name));
    const Floats biases = gaussian(int64_t{3} * (45 + 45 + 64), rng_);
    const std::span all(biases);
    for (const Activation& activation : activations) {
        for (const int variant : {0, 1, 2}) {
            SCOPED_TRACE(testing::Message() << "kind " << static_cast<int>(activation.kind) << ", variant " << variant);
            Problem problem("q8_0", variant == 0 ? "q8_0" : "q4_0", "f16", {3, 45, 64}, 3, 2, rng_);
            problem.layer.experts = {activation, all.first(135), all.subspan(135, 135), all.last(192), variant == 1};
            if (variant == 2) {
                problem.layer.gate.reset();
                problem.layer.experts.gate_bias = {};
            }
            expect_accurate(problem);
        }
    }
}

TEST_P(Calls, TakeThousandsOfExpertsAndSixtyFourSlots) {
    expect_accurate(Problem("q8_0", {4096, 32, 32}, 1, 64, rng_), {context(), Precision::automatic, Kernel::gemm});
    expect_accurate(Problem("q8_0", {4096, 32, 32}, 1, 64, rng_), {context()});
}

TEST_P(Calls, RunLongInputsInChunks) {
    if (is_emulated()) GTEST_SKIP() << "too slow to emulate";
    expect_accurate(Problem("q4_0", {5, 32, 64}, 150000, 2, rng_), {context()});
}

TEST_P(Calls, TakeNoTokensAndNoSlots) {
    const Experts experts = Problem("q8_0", {2, 32, 32}, 1, 1, rng_).build({context()});
    const Floats x(32, 1);
    Floats y = nans(32);
    experts({nullptr, DType::f32, 0, 32}, {nullptr, DType::i32, 0, 2}, {nullptr, DType::f32, 0, 2},
            {nullptr, DType::f32, 0, 32});
    experts(rows_of(x, 32), {nullptr, DType::i32, 1, 0}, {nullptr, DType::f32, 1, 0}, rows_of(y, 32));
    EXPECT_THAT(y, testing::Each(0));
}

TEST_P(Calls, SkipAndFlagIdsOutsideTheRange) {
    Problem problem("q8_0", {4, 32, 64}, 3, 2, rng_);
    problem.ids = {0, -1, -1, 3, -1, -1};
    for (const Options& options : every_setting()) {
        const Experts experts = problem.build(options);
        const ProblemOnGpu on_gpu(problem);
        on_gpu.run(experts);
        const Floats want = on_gpu.y.get();
        EXPECT_FALSE(options.context.take_bad_id_flag());
        // Every other column of 64-bit ids, one of which is an expert's in its low bits.
        const OnGpu<int64_t> ids({0, 4, 9, int64_t{1} << 32, 3, 9, -2, -1, 9}, 3);
        experts(on_gpu.x.matrix(), {ids.data(), 3, 2, 3}, on_gpu.weights.matrix(), on_gpu.x.matrix());
        EXPECT_EQ(on_gpu.x.get(), want);
        EXPECT_TRUE(options.context.take_bad_id_flag());
        EXPECT_FALSE(options.context.take_bad_id_flag());
    }
}

/// With everything that a layer can have.
Problem whole_block(int64_t tokens, Rng& rng) {
    static const Floats logit_bias = gaussian(6, rng);
    Problem problem("q8_0", {6, 32, 96}, tokens, 2, rng);
    problem.layer.router_bias = logit_bias;
    problem.layer.shared = {random_weights("q4_0", {1, 64, 96}, rng),
                            random_weights("q4_0", {1, 64, 96}, rng),
                            random_weights("f16", {1, 96, 64}, rng),
                            {},
                            random_weights("f32", {1, 1, 96}, rng)};
    return problem;
}

TEST_P(Calls, AWholeBlockRoutesAsFloat64Does) {
    const Ids table = {0, 1, 5, 2, 3, -1};
    for (const bool by_token_id : {false, true}) {
        Problem problem = whole_block(11, rng_);
        if (by_token_id) problem.layer.token_experts = rows_of(table, 2);
        const Ids token_ids = validation::random_token_ids(11, 3, rng_);
        const Layer layer(problem.layer, {context(), Precision::f32});
        layer.route(rows_of(problem.x, 96), rows_of(token_ids, 1), rows_of(problem.ids, 2),
                    rows_of(problem.weights, 2));
        Floats y = nans(std::ssize(problem.x));
        StageTimes times;
        layer(rows_of(problem.x, 96), rows_of(token_ids, 1), rows_of(y, 96), {.times = &times});
        EXPECT_LT(relative_l2(y, validation::reference_layer(problem.layer, problem.x, problem.ids, token_ids)), 1e-5);
        EXPECT_THAT((std::vector{times.route, times.plan, times.quantize, times.gate_up, times.down, times.combine}),
                    testing::Each(testing::Gt(0)));
    }
}

TEST_P(Calls, AGraphReplaysWithNewInputsAndOutlivesGrowingScratch) {
    const std::shared_ptr<void> stream = cuda::runtime::make_stream();
    const CallOptions call{.stream = stream.get()};
    for (const Kernel kernel : {Kernel::matvec, Kernel::gemm}) {
        const Problem problem = whole_block(3, rng_);
        const Context own({.device = context().device()});
        const Layer layer(problem.layer, {own, Precision::automatic, kernel});
        ProblemOnGpu on_gpu(problem);
        const auto replay = capture(stream.get(), [&] { layer(on_gpu.x.matrix(), on_gpu.y.matrix(), call); });
        const int64_t scratch = own.scratch_bytes();
        layer(on_gpu.x.matrix(), on_gpu.x.matrix(), call);
        EXPECT_EQ(own.scratch_bytes(), scratch);

        const Floats many = gaussian(int64_t{20} * 96, rng_);
        Floats want = many;
        layer(rows_of(many, 96), rows_of(want, 96), call);
        EXPECT_GT(own.scratch_bytes(), scratch);
        on_gpu.x.set(many);
        replay();
        EXPECT_LT(relative_l2(on_gpu.y.get(stream.get()), doubles(std::span(want).first(3 * 96))), 1e-6);
    }
}

TEST_P(Calls, ComeFromSeveralThreadsOnSharedAndSeparateStreams) {
    const Problem problem("q4_0", {3, 32, 64}, 4, 2, rng_);
    const Experts experts = problem.build({context(), Precision::automatic, Kernel::gemm});
    const Floats want = run(experts, problem.x, problem.ids, problem.weights);
    std::vector<std::jthread> threads(12);
    for (size_t i = 0; i < threads.size(); ++i) {
        threads[i] = std::jthread([&, i] {
            const ProblemOnGpu on_gpu(problem);
            const std::shared_ptr<void> stream = i < 2 ? nullptr : cuda::runtime::make_stream();
            for (int call = 0; call < (is_emulated() ? 1 : 200); ++call) on_gpu.run(experts, stream.get());
            EXPECT_EQ(on_gpu.y.get(stream.get()), want);
        });
    }
}

TEST_P(Calls, KeepTheScratchOfEveryStreamInAPool) {
    const Problem problem("q4_0", {3, 32, 64}, 1, 2, rng_);
    const Context own(ContextOptions{.device = context().device()});
    const Experts experts = problem.build({own});
    const ProblemOnGpu on_gpu(problem);
    std::vector<std::shared_ptr<void>> streams(32);
    int64_t each = 0;
    for (std::shared_ptr<void>& stream : streams) {
        stream = cuda::runtime::make_stream();
        on_gpu.run(experts, stream.get());
        cuda::runtime::wait_for(stream.get());
        if (each == 0) each = own.scratch_bytes();
    }
    EXPECT_GT(each, 0);
    EXPECT_EQ(own.scratch_bytes(), 32 * each);
}

TEST_P(Calls, NeverGetWidenedWeights) {
    const Weights weights = random_weights("iq1_s", {1, 32, 256}, rng_);
    EXPECT_FALSE(weights.pack(context(), {.widen = true}).widened());
    EXPECT_ERROR(Linear(weights.pack({}, {.widen = true}), {context()}), Status::unsupported, "widened for the CPU");
}

TEST_P(Calls, NameWhatIsWrong) {
    const Weights weights = random_weights("q8_0", {1, 32, 32}, rng_);
    EXPECT_ERROR(Linear(weights, {.context = context(), .repack = false}), Status::unsupported, "repack");
    EXPECT_INVALID(Linear(weights.pack(context())), "packed for cuda:0");
    EXPECT_INVALID(Context({.device = "cuda:999"}), "cuda:999");
    EXPECT_INVALID(context().rebalance(), "vram_budget");
    EXPECT_ERROR(cuda::runtime::allocate(size_t{1} << 44, "weights"), Status::out_of_memory,
                 "of GPU memory for weights");
    EXPECT_EQ(run(Linear(weights, {context()}), Floats(32)), Floats(32));
}

}  // namespace
}  // namespace moeq::test
