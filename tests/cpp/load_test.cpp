// As a server uses it: for a long time, from many threads, across fork(), and with memory running out.

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "allocations.hpp"
#include "helpers.hpp"
#include "moeq/moeq.h"
#include "support/interrupts.hpp"

namespace moeq::test {
namespace {

class UnderLoad : public testing::Test {
  protected:
    Floats call(const Experts& experts, bool submitted = false) const {
        if (!submitted) return run(experts, problem_.x, problem_.ids, problem_.weights);
        Floats y = nans(std::ssize(problem_.x));
        experts.submit(rows_of(problem_.x, 32), rows_of(problem_.ids, 2), rows_of(problem_.weights, 2), rows_of(y, 32))
            .wait();
        return y;
    }

    /// Runs `work` with its first allocation failing, then its second, and so on. It returns whether it succeeded.
    static void fail_each_allocation(const std::function<bool()>& work) {
        int failures = 0;
        for (int64_t nth = 0;; ++nth) {
            failing_allocation = allocations + nth;
            bool succeeded = false;
            try {
                succeeded = work();
            } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
            }
            const int64_t failing = failing_allocation.exchange(-1);
            failures += succeeded ? 0 : 1;
            if (allocations > failing) continue;
            EXPECT_TRUE(succeeded);
            break;
        }
        EXPECT_GT(failures, 0);
    }

    Rng rng_{1};
    Problem problem_{"q4_0", {4, 64, 32}, 2, 2, rng_};
    Floats want_ = problem_.solve({Context({.threads = 1})});
};

TEST_F(UnderLoad, AHundredThousandCallsFromFourThreadsKeepMemoryFlat) {
    const Context context({.threads = 2});
    const Experts experts = problem_.build({context});
    const auto call_many = [&](int count) {
        std::atomic<int> wrong = 0;
        std::vector<std::thread> callers(4);
        for (std::thread& caller : callers) {
            caller = std::thread([&] {
                for (int i = 0; i < count / 4; ++i) wrong += call(experts, i % 16 == 0) == want_ ? 0 : 1;
            });
        }
        for (std::thread& caller : callers) caller.join();
        return wrong.load();
    };
    ASSERT_EQ(call(experts, true), want_);
    const int64_t scratch_of_one = context.scratch_bytes(), live = live_allocations;
    EXPECT_EQ(call_many(unless_cross_built(100'000, 1000)), 0);
    // Each call that has run beside others leaves a plan and scratch for the next.
    EXPECT_LE(context.scratch_bytes(), 4 * scratch_of_one);
    EXPECT_LE(live_allocations - live, 4 * 4);
}

TEST_F(UnderLoad, AChildWorksWhateverOtherThreadsWereDoingAtTheFork) {
    if (kCrossBuilt) GTEST_SKIP() << "qemu-user cannot start threads after a fork from several";
#ifdef __SANITIZE_ADDRESS__
    GTEST_SKIP() << "AddressSanitizer's own allocator may be locked at the fork";
#endif
    const Experts experts = problem_.build({Context::shared({.threads = 1})});
    const auto use_everything = [&] {
        return call(experts, Context::shared({.threads = 1}).threads() == 1) == want_ && call(experts) == want_;
    };
    std::atomic<bool> done = false;
    std::vector<std::thread> callers(3);
    for (std::thread& caller : callers) {
        caller = std::thread([&] {
            while (!done) call(experts);
        });
    }
    ASSERT_TRUE(use_everything());
    for (int status = 0, forks = 0; forks < 200 && status == 0; ++forks) {
        const pid_t child = fork();
        if (child == 0) {
            alarm(20);
            _exit(use_everything() ? 0 : 1);
        }
        waitpid(child, &status, 0);
        EXPECT_EQ(status, 0);
    }
    done = true;
    for (std::thread& caller : callers) caller.join();
}

TEST_F(UnderLoad, AFailedAllocationIsAnErrorAndLeavesEverythingUsable) {
    const Floats values = gaussian(int64_t{64} * 256, rng_);
    std::optional<Experts> experts;
    fail_each_allocation(
        [&] { return experts.emplace(problem_.build({Context({.threads = 2, .partitions = 2})})), true; });
    ASSERT_TRUE(experts.has_value());
    const Experts& built = *experts;  // NOLINT(bugprone-unchecked-optional-access)
    for (const bool submitted : {false, true}) fail_each_allocation([&] { return call(built, submitted) == want_; });
    fail_each_allocation([&] { return built.export_expert(1, {.parts = 2}).size() == 2; });
    fail_each_allocation([&] { return Layer(problem_.layer).experts().hidden_size() == 32; });
    fail_each_allocation([&] { return quantize(rows_of(values, 256), "q4_k", 1).shape.rows == 64; });
    fail_each_allocation([&] { return quantize_activations(rows_of(values, 256), Precision::nvfp4).rows == 64; });
    EXPECT_EQ(call(built, true), want_);
}

TEST_F(UnderLoad, TheCApiReportsAFailedAllocationAndThrowsNothing) {
    const Floats values = gaussian(int64_t{32} * 32, rng_);
    const moeq_const_matrix matrix{values.data(), MOEQ_F32, 32, 32, 32};
    Floats y(values.size());
    moeq_status unexpected = MOEQ_OK;
    const auto ok = [&](moeq_status status) {
        if (status != MOEQ_OK && status != MOEQ_OUT_OF_MEMORY) unexpected = status;
        return status == MOEQ_OK;
    };
    fail_each_allocation([&]() noexcept {
        moeq_context* context = nullptr;
        moeq_weights* weights = nullptr;
        moeq_linear* linear = nullptr;
        char text[100];
        moeq_options options = MOEQ_OPTIONS_INIT;
        bool done = ok(moeq_context_create(nullptr, &context));
        options.context = context;
        done = done && ok(moeq_quantize(matrix, "q8_0", 1, nullptr, &weights, nullptr)) &&
               ok(moeq_linear_create(weights, &options, &linear)) &&
               ok(moeq_linear_run(linear, matrix, {y.data(), MOEQ_F32, 32, 32, 32}, nullptr)) &&
               moeq_linear_explain(linear, 1, text, sizeof text) > 0 && moeq_format_name(0) != nullptr;
        moeq_linear_free(linear);
        moeq_weights_free(weights);
        moeq_context_free(context);
        return done;
    });
    EXPECT_EQ(unexpected, MOEQ_OK);
}

TEST_F(UnderLoad, AHostMayInterruptALongCallAndGoOn) {
    const Problem longer("q4_0", {4, 32, 32}, 2100, 1, rng_);
    const Experts experts = longer.build({});
    {
        const InterruptScope scope([] { throw std::runtime_error("stop"); });
        EXPECT_THROW(run(experts, longer.x, longer.ids, longer.weights), std::runtime_error);
    }
    EXPECT_LT(relative_l2(run(experts, longer.x, longer.ids, longer.weights), longer.reference()), 2e-2);
}

}  // namespace
}  // namespace moeq::test
