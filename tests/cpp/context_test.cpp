#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "allocations.hpp"
#include "helpers.hpp"

namespace moeq::test {
namespace {

class Contexts : public testing::Test {
  protected:
    Rng rng_{1};
    Problem problem_{"q4_0", {16, 64, 256}, 40, 4, rng_};
    Floats want_ = problem_.solve({Context({.threads = 1})});
};

TEST_F(Contexts, AWarmCallAllocatesNothing) {
    const Context context({.threads = 2});
    const Layer layer(problem_.layer, {context});
    const Linear indexed(problem_.layer.up, {context});
    const ConstMatrix x = rows_of(problem_.x, 256);
    Floats y(problem_.x.size());
    const auto call_all = [&](int64_t tokens) {
        layer(x.slice(0, tokens), {y.data(), tokens, 256});
        layer.experts()(x, rows_of(problem_.ids, 4), rows_of(problem_.weights, 4), rows_of(y, 256));
        indexed(x, rows_of(problem_.ids, 4), rows_of(y, 64));
    };
    std::fill(problem_.ids.begin(), problem_.ids.end(), -1);  // warmed by the least demanding routing
    call_all(40);
    validation::random_routing(problem_.ids, 4, 16, 0, rng_);
    const int64_t scratch = context.scratch_bytes();
    const int64_t before = allocations;
    call_all(40);
    call_all(1);
    EXPECT_EQ(allocations, before);
    EXPECT_EQ(context.scratch_bytes(), scratch);
}

TEST_F(Contexts, ScratchIsSharedByLayersAndBoundedForLongInputs) {
    if (kCrossBuilt) GTEST_SKIP() << "takes minutes under qemu-user";
    const Context context({.threads = 2});
    const Problem wide("f16", {2, 4096, 8}, 20'000, 2, rng_);  // 625 MiB of intermediates
    wide.solve({context});
    const int64_t scratch = context.scratch_bytes();
    EXPECT_LT(scratch, 128 << 20);
    problem_.solve({context});
    EXPECT_EQ(context.scratch_bytes(), scratch);
}

TEST_F(Contexts, SeveralThreadsMayCallOneOperator) {
    const Experts experts = problem_.build({Context({.threads = 2})});
    std::vector<std::thread> callers(4);
    for (std::thread& caller : callers) {
        caller = std::thread([&] {
            for (int i = 0; i < 20; ++i) EXPECT_TRUE(run(experts, problem_.x, problem_.ids, problem_.weights) == want_);
        });
    }
    for (std::thread& caller : callers) caller.join();
}

TEST_F(Contexts, AHostsExecutorMayRunWorkersOneAfterAnother) {
    int regions = 0;
    const Executor backwards = [&](int workers, void (*work)(void*, int), void* job) {
        ++regions;
        EXPECT_LE(workers, 5);
        while (workers > 0) work(job, --workers);
    };
    const Experts experts = problem_.build({Context({.threads = 5, .executor = backwards})});
    regions = 0;
    EXPECT_TRUE(run(experts, problem_.x, problem_.ids, problem_.weights) == want_);
    EXPECT_EQ(regions, 1);
}

TEST_F(Contexts, CallsWorkInsideAHostsOpenMpRegion) {
    const Experts experts = problem_.build({Context({.threads = 3})});
#pragma omp parallel num_threads(2)
    EXPECT_TRUE(run(experts, problem_.x, problem_.ids, problem_.weights) == want_);
}

TEST_F(Contexts, ThreadsWorkOnBothSidesOfAFork) {
    const Options threaded{Context({.threads = 2})};
    problem_.solve(threaded);
    const pid_t child = fork();
    if (child == 0) {
        alarm(20);
        _exit(problem_.solve(threaded) == want_ ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_TRUE(problem_.solve(threaded) == want_);
}

TEST(Context, EqualOptionsShareOne) {
    EXPECT_EQ(&Context::shared({.threads = 3}).state(), &Context::shared({.threads = 3}).state());
    EXPECT_NE(&Context::shared({.threads = 3}).state(), &Context({.threads = 3}).state());
    EXPECT_EQ(&Context().state(), &Context::shared({.threads = Context().threads()}).state());
    EXPECT_EQ(isas().back(), "portable");
}

}  // namespace
}  // namespace moeq::test
