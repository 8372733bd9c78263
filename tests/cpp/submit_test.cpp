#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "helpers.hpp"

namespace moeq::test {
namespace {

/// Its context runs nothing while `held_` is set.
class Submissions : public testing::Test {
  protected:
    Pending submit(const Experts& experts, const Floats& x, Floats& y, const CallOptions& call = {}) const {
        return experts.submit(rows_of(x, 64), rows_of(problem_.ids, 2), rows_of(problem_.weights, 2), rows_of(y, 64),
                              call);
    }
    Experts build() {
        const Executor gated = [this](int workers, void (*work)(void*, int), void* job) {
            while (held_) std::this_thread::yield();
            if (fails_) throw Error(Status::out_of_memory, "no threads");
            while (workers > 0) work(job, --workers);
        };
        return problem_.build({Context({.threads = 2, .executor = gated})});
    }

    std::atomic<bool> held_ = false, fails_ = false;
    Rng rng_{1};
    Problem problem_{"q8_0", {4, 64, 64}, 3, 2, rng_};
    Experts experts_ = build();
    Floats want_ = run(experts_, problem_.x, problem_.ids, problem_.weights);
    Floats y_ = nans(std::ssize(want_));
};

TEST_F(Submissions, ReturnBeforeTheWorkAndRunInOrder) {
    std::vector<uint8_t> mask(4);
    Floats second = y_;
    held_ = true;
    const Pending first = submit(experts_, problem_.x, y_, {.mask = mask});
    const Pending last = submit(experts_, y_, second);
    mask.assign(4, 1);
    EXPECT_FALSE(first.ready() || last.ready());
    held_ = false;
    last.wait();
    EXPECT_TRUE(first.ready());
    EXPECT_EQ(y_, want_);
    EXPECT_EQ(second, run(experts_, want_, problem_.ids, problem_.weights));
}

TEST_F(Submissions, OutliveTheirOperatorAndAreWaitedForWhenDropped) {
    {
        const Pending pending = submit(build(), problem_.x, y_);
    }
    EXPECT_EQ(y_, want_);
}

TEST_F(Submissions, ReportBadArgumentsAtOnceAndLaterErrorsOnWaiting) {
    Floats too_short(64);
    EXPECT_INVALID(std::ignore = submit(experts_, problem_.x, too_short), "out has 1 rows");
    fails_ = true;
    const Pending failed = submit(experts_, problem_.x, y_);
    for (int time = 0; time < 2; ++time) EXPECT_ERROR(failed.wait(), Status::out_of_memory, "no threads");
    fails_ = false;
    submit(experts_, problem_.x, y_).wait();
    EXPECT_EQ(y_, want_);
}

TEST_F(Submissions, NeverHangAfterAFork) {
    if (kCrossBuilt) GTEST_SKIP() << "qemu-user cannot start a thread after a fork with threads";
    held_ = true;
    Floats other = y_;
    const Pending parents = submit(experts_, problem_.x, other);
    usleep(20000);  // until it holds no lock
    const pid_t child = fork();
    held_ = false;
    if (child == 0) {
        alarm(20);
        EXPECT_ERROR(parents.wait(), Status::unsupported, "before fork()");
        submit(experts_, problem_.x, y_).wait();
        _exit(y_ == want_ && !HasFailure() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    parents.wait();
    EXPECT_EQ(other, want_);
}

}  // namespace
}  // namespace moeq::test
