#include <thread>

#include "cpp/helpers.hpp"
#include "moe/context.hpp"
#include "support/errors.hpp"

namespace moeq::test {
namespace {

constexpr double kRoundedAlike = 2e-4;

Context metal() { return Context::shared({.device = "metal"}); }

Context with_tile(int tokens, int rows) {
    const Context context({.device = "metal"});
    context.state().cpu.probe = {tokens, rows};
    return context;
}

double error_against_f16_operands(const Problem& problem, const Options& options) {
    const Experts experts = problem.build(options);
    const auto in_f16 = [](int64_t) { return "gate: metal x f16\nup: metal x f16\ndown: metal x f16"; };
    return relative_l2(
        run(experts, problem.x, problem.ids, problem.weights),
        validation::reference_experts(problem.layer, problem.x, problem.ids, doubles(problem.weights), in_f16));
}

class FineGrained : public testing::TestWithParam<std::tuple<const char*, const char*, int>> {};
INSTANTIATE_TEST_SUITE_P(Metal, FineGrained,
                         testing::Values(std::tuple("q2_0", "q2_0", 256), std::tuple("iq3_xxs", "iq4_nl", 9),
                                         std::tuple("q4_k", "q5_1", 1)));

TEST_P(FineGrained, LayerMatchesTheReferenceWithF16Operands) {
    const auto [format, down, tokens] = GetParam();
    Rng rng(1);
    const double error =
        error_against_f16_operands(Problem(format, format, down, {16, 640, 2560}, tokens, 10, rng), {metal()});
    EXPECT_LT(error, kRoundedAlike);
    std::cout << "relative L2 error: " << error << '\n';
}

TEST(Metal, DecodesEveryFormatExactly) {
    Rng rng(1);
    for (const Format format : formats()) {
        const int64_t cols = round_up(int64_t{259}, format.block_cols());
        const Weights weights = random_weights(format, {1, 37, cols}, rng);
        Floats identity(cols * cols), want(37 * cols);
        for (int64_t col = 0; col < cols; ++col) identity[col * cols + col] = 1;
        Weights unscaled = weights;
        unscaled.expert_scales = {};
        unscaled.dequantize(want);
        const Floats got = run(Linear(unscaled, {metal(), Precision::f32}), identity);
        for (int64_t i = 0; i < std::ssize(want); ++i) {
            ASSERT_EQ(got[i % cols * 37 + i / cols], want[i]) << format.name() << ", weight " << i;
        }
    }
}

TEST(Metal, WeightsPastTheRangeOfF16Survive) {
    Rng rng(1);
    constexpr int64_t kCols = 64;
    const Floats sizes = {1e-30F, 1e-9F, 1, 65504, 1e6F, 1e30F};
    Floats values = gaussian(std::ssize(sizes) * kCols, rng);
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::abs(values[i]) * sizes[i / kCols];
    const Weights weights = f32_weights({1, std::ssize(sizes), kCols}, values);
    for (const Kernel kernel : {Kernel::matvec, Kernel::gemm}) {
        for (const float size : {1e-7F, 1.0F, 1e6F}) {
            const Floats x(kCols, size), y = run(Linear(weights, {metal(), Precision::f16, kernel}), x);
            const std::vector<double> want = validation::reference_product(weights, 0, doubles(x));
            for (size_t row = 0; row < y.size(); ++row) EXPECT_NEAR(y[row] / want[row], 1, 1e-3) << sizes[row];
        }
    }
}

TEST(Metal, EveryTileGivesTheSameBits) {
    Rng rng(1);
    const Problem problem("q4_0", "iq4_nl", "f16", {3, 141, 160}, 75, 2, rng);
    for (const Precision precision : {Precision::f16, Precision::f32}) {
        const auto want = bits_of(problem.solve({metal(), precision}));
        for (const auto& [tokens, rows] : {std::pair{8, 32}, {24, 96}, {64, 128}}) {
            const Experts experts = problem.build({with_tile(tokens, rows), precision});
            EXPECT_THAT(experts.explain(50), testing::HasSubstr(concat(tokens, " tokens by ", rows, " rows")));
            EXPECT_TRUE(bits_of(run(experts, problem.x, problem.ids, problem.weights)) == want) << tokens;
        }
    }
    EXPECT_INVALID(problem.build({with_tile(12, 32)}), "multiple of 8 tokens");
    EXPECT_INVALID(problem.build({with_tile(8, 160)}), "rows up to 128");
}

TEST(Metal, SharesPackedWeightsWithTheCpuAndOutlivesThem) {
    Rng rng(1);
    const Floats x = gaussian(64, rng);
    std::optional<PackedWeights> packed = random_weights("q8_0", {1, 40, 64}, rng).pack(metal());
    const Floats want = run(Linear(*packed, {Context(), Precision::f32}), x);
    const Linear linear(*packed, {metal(), Precision::f32});
    packed.reset();
    EXPECT_LT(relative_l2(run(linear, x), doubles(want)), 1e-6);
}

TEST(Metal, TakesCallsFromManyThreads) {
    Rng rng(1);
    const Problem problem("q8_0", {3, 32, 64}, 5, 2, rng);
    const Floats want = problem.solve({metal()});
    std::vector<std::thread> threads(4);
    for (auto& thread : threads) thread = std::thread([&] { EXPECT_EQ(problem.solve({metal()}), want); });
    for (auto& thread : threads) thread.join();
}

TEST(Metal, NamesItsKernelsAndWhatItLacks) {
    Rng rng(1);
    const Weights weights = random_weights("q4_0", {1, 32, 32}, rng);
    EXPECT_THAT(devices(), testing::Contains("metal"));
    EXPECT_EQ(Linear(weights, {metal()}).explain(1), "metal matvec q4_0 x f16");
    EXPECT_EQ(Linear(weights, {metal(), Precision::f32}).explain(64),
              "metal gemm q4_0 x f32, tiles of 32 tokens by 64 rows");
    EXPECT_ERROR(Linear(weights, {metal(), Precision::fp8}), Status::unsupported, "f16 or f32");
    EXPECT_ERROR(Linear(weights, {.context = metal(), .repack = false}), Status::unsupported, "repack");
    EXPECT_INVALID(Context({.device = "metal", .vram_budget = 1}), "shares the CPU's memory");
}

}  // namespace
}  // namespace moeq::test
