#include <atomic>
#include <thread>

#include "cpp/helpers.hpp"

namespace moeq::test {
namespace {

Context context(int threads, int partitions) {
    return Context({.threads = threads, .partitions = partitions, .isa = "portable"});
}

class Races : public testing::Test {
  protected:
    Rng rng_{1};
};

TEST_F(Races, AreNotInAnyScheduleOrPartitioning) {
    for (const int64_t tokens : {1, 5, 140}) {
        const Problem problem("q4_0", "int4", "fp8_block", {6, 160, 256}, tokens, 2, rng_);
        for (const Precision precision : {Precision::int8, Precision::fp8}) {
            const Floats want = problem.solve({context(1, 1), precision});
            for (const auto& [threads, partitions] : {std::pair(2, 1), {4, 0}, {7, 3}, {3, 8}, {16, 2}}) {
                EXPECT_TRUE(problem.solve({context(threads, partitions), precision}) == want);
            }
        }
    }
}

TEST_F(Races, AreNotBetweenCallsSubmissionsAndExports) {
    const Problem problem("int4", {6, 256, 128}, 9, 2, rng_);
    const Layer layer(problem.layer, {context(4, 2)});
    const ConstMatrix x = rows_of(problem.x, 128);
    Floats want(problem.x.size());
    layer(x, rows_of(want, 128));
    std::vector<std::thread> callers(4);
    for (std::thread& caller : callers) {
        caller = std::thread([&] {
            std::vector<uint8_t> mask(6);
            for (int round = 0; round < 6; ++round) {
                Floats submitted(want.size()), called(want.size());
                const Pending pending = layer.submit(x, rows_of(submitted, 128), {.mask = mask});
                mask[round] = 1;
                layer(x, rows_of(called, 128));
                mask[round] = 0;
                EXPECT_EQ(layer.experts().export_expert(round, {.parts = 2}).size(), 2);
                pending.wait();
                EXPECT_TRUE(submitted == want && called == want);
            }
        });
    }
    for (std::thread& caller : callers) caller.join();
}

TEST_F(Races, WouldBeFound) {
    const Problem problem("q4_0", {2, 64, 64}, 1, 1, rng_);
    const Experts experts = problem.build({context(1, 1)});
    Floats y(64);
    const auto read_too_early = [&] {
        const auto call = [&] {
            experts(rows_of(problem.x, 64), rows_of(problem.ids, 1), rows_of(problem.weights, 1), rows_of(y, 64));
        };
        std::atomic<bool> done = false;
        std::thread other([&] {
            call();
            done.store(true, std::memory_order_relaxed);
        });
        while (!done.load(std::memory_order_relaxed)) std::this_thread::yield();
        EXPECT_NE(y[0], 0);
        other.join();
        std::exit(0);
    };
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_DEATH(read_too_early(), "data race(.|\n)*store_row");
}

}  // namespace
}  // namespace moeq::test
