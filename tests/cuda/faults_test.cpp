// Features that are turned off or do not work, memory that runs out, and a device that is lost.

#include <cstdlib>

#include "cuda/helpers.hpp"
#include "support/errors.hpp"

namespace moeq::test {
namespace {

using testing::HasSubstr;

class Faulty : public OnEveryPath {
  protected:
    void SetUp() override { select_gpu(is_emulated() ? "sm_90" : GetParam()); }
    void TearDown() override {
        faults = {};
        unsetenv("MOEQ_CUDA_WITHOUT");
    }

    static Context open(std::optional<int64_t> budget = {}) {
        return Context({.threads = 2, .device = "cuda", .vram_budget = budget, .stream_tokens = budget ? 4 : 0});
    }
    /// Returns what `explain` says.
    std::string expect_accurate(const Context& opened, Precision precision = Precision::automatic) const {
        const Experts experts = problem_.build({opened, precision, Kernel::gemm});
        expect_accurate(experts);
        return experts.explain(9);
    }
    void expect_accurate(const Experts& experts) const {
        const double limit = validation::tolerance(validation::precision_in(experts.explain(9)));
        EXPECT_LT(relative_l2(run(experts, problem_.x, problem_.ids, problem_.weights), problem_.reference()), limit);
    }

    Problem problem_{"q4_0", "q8_0", "fp8_block", {4, 32, 128}, 9, 2, rng_};
};
MOEQ_ON_ONE_GPU(Faulty);

TEST_P(Faulty, EachFeatureCanBeTurnedOff) {
    if (!expect_accurate(open()).starts_with("gate: sm_90 ")) GTEST_SKIP() << "needs a GPU with all three";
    for (const auto& [without, kernel] : {std::pair{"pdl", "q4_0 x bf16"},
                                          {"wgmma", "q4_0 x int8"},
                                          {"tma", "q4_0 x f32"},
                                          {"wgmma,pdl", "fp8_block x f32"}}) {
        setenv("MOEQ_CUDA_WITHOUT", without, 1);
        const Context opened = open();
        EXPECT_THAT(expect_accurate(opened), testing::AllOf(HasSubstr(kernel), HasSubstr(concat("without ", without))));
        EXPECT_THAT(expect_accurate(opened, Precision::fp8), HasSubstr("fp8_block x fp8"));
    }
    setenv("MOEQ_CUDA_WITHOUT", "wgma", 1);
    EXPECT_INVALID(open(), "Did you mean 'wgmma'");
}

TEST_P(Faulty, TheSelfTestStepsDownOnlyFromWhatIsWrong) {
    testing::internal::CaptureStderr();
    expect_accurate(open());
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    if (!is_emulated()) GTEST_SKIP() << "the rest needs the emulation's faults";
    for (const auto& [fault, name] : {std::pair{&Faults::wgmma_is_wrong, "wgmma"},
                                      {&Faults::bulk_copies_are_wrong, "tma"},
                                      {&Faults::dependent_launches_are_dropped, "pdl"}}) {
        faults = {};
        faults.*fault = true;
        testing::internal::CaptureStderr();
        expect_accurate(open());
        EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::EndsWith(concat("without ", name, "\n")));
    }
}

TEST_P(Faulty, AnyAllocationMayFailAndTheNextTrySucceeds) {
    if (!is_emulated()) GTEST_SKIP() << "needs the emulation's faults";
    select_gpu("sm_80");
    for (const std::optional<int64_t> budget : {std::optional<int64_t>(), {20'000}}) {
        int failures = 0;
        for (bool failed = true; failed; failures += failed ? 1 : 0) {
            const Context opened = open(budget);
            std::optional<Experts> experts;
            faults.allocations_left = failures;
            try {
                expect_accurate(experts.emplace(problem_.build({opened})));
                failed = false;
            } catch (const Error& error) {
                EXPECT_EQ(error.status(), Status::out_of_memory) << error.what();
            }
            faults = {};
            expect_accurate(experts ? *experts : problem_.build({opened}));
        }
        EXPECT_GT(failures, 10);
    }
}

TEST_P(Faulty, ALostDeviceFailsEveryCallAndClosesCleanly) {
    if (!is_emulated()) GTEST_SKIP() << "needs the emulation's faults";
    for (const std::optional<int64_t> budget : {std::optional<int64_t>(), {20'000}}) {
        faults = {};
        const Experts experts = problem_.build({open(budget)});
        const ProblemOnGpu on_gpu(problem_);
        on_gpu.run(experts);
        faults.device_is_lost = true;
        EXPECT_ERROR(on_gpu.run(experts), Status::unsupported, "CUDA");
        EXPECT_ERROR(run(experts, problem_.x, problem_.ids, problem_.weights), Status::unsupported, "CUDA");
    }
}

TEST_P(Faulty, LayersShareAPinOrSayThatThereIsNone) {
    const Context opened = open(0);
    const auto pack = [&](const Weights& weights) { return weights.pack(opened); };
    const PackedWeights gate = pack(problem_.layer.up), down = pack(problem_.layer.down);
    problem_.layer.gate = problem_.layer.up;
    std::optional<Experts> first(std::in_place, gate, gate, down, ExpertsConfig{}, Options{opened});
    const Experts second(gate, gate, down, {}, {opened});
    expect_accurate(*first);
    expect_accurate(second);
    first.reset();
    expect_accurate(second);
    EXPECT_THAT(second.explain(9), testing::Not(HasSubstr("pinned")));
    if (!is_emulated()) GTEST_SKIP() << "the rest needs the emulation's faults";
    faults.pinning_is_refused = true;
    EXPECT_THAT(expect_accurate(opened), HasSubstr("cannot be pinned"));
}

}  // namespace
}  // namespace moeq::test
