#pragma once

#include <atomic>
#include <cstdint>
#include <new>
#include <thread>

#include "support/scratch.hpp"
#include "support/stopwatch.hpp"

namespace moeq::cpu {

/// One stage of a parallel region: tasks that must all finish before the next stage starts.
///
/// Each worker owns a run of consecutive tasks, so it knows what to prefetch, and when that is done it takes tasks
/// from the far end of the others' runs. Workers wait for tasks, never for each other, so a worker that is late or
/// never runs alongside the rest holds nobody up.
class Phase {
  public:
    void carve(Carver& carver, int most_workers) { ranges_ = carver.take<Range>(most_workers); }

    void start(int64_t tasks, int workers) {
        workers_ = workers;
        pending_.store(tasks, std::memory_order_relaxed);
        finished_at_ = Clock::now();
        for (int w = 0; w < workers; ++w) new (ranges_ + w) Range{join(tasks * w / workers, tasks * (w + 1) / workers)};
    }

    /// Calls `run(task, likely_next_task)` until none is left, then waits for the tasks that others have taken.
    template <class Run>
    void work(int worker, Run run) {
        int64_t done = 0;
        for (int turn = 0; turn < workers_; ++turn) {
            std::atomic<uint64_t>& range = ranges_[(worker + turn) % workers_].bounds;
            uint64_t seen = range.load(std::memory_order_relaxed);
            while (first_of(seen) < end_of(seen)) {
                const bool own = turn == 0;
                const int64_t first = first_of(seen) + (own ? 1 : 0);
                const int64_t end = end_of(seen) - (own ? 0 : 1);
                if (!range.compare_exchange_weak(seen, join(first, end), std::memory_order_relaxed)) continue;
                const int64_t task = own ? first - 1 : end;
                run(task, first == end ? task : task + (own ? 1 : -1));
                ++done;
                seen = join(first, end);
            }
        }
        if (done != 0 && pending_.fetch_sub(done, std::memory_order_acq_rel) == done) finished_at_ = Clock::now();
        for (int64_t spins = 0; pending_.load(std::memory_order_acquire) != 0; ++spins) relax(spins);
    }

    /// Valid once the region has ended.
    Clock::time_point finished_at() const { return finished_at_; }

  private:
    struct alignas(64) Range {
        std::atomic<uint64_t> bounds;
    };

    static uint64_t join(int64_t first, int64_t end) { return static_cast<uint64_t>(end) << 32 | first; }
    static int64_t first_of(uint64_t bounds) { return static_cast<uint32_t>(bounds); }
    static int64_t end_of(uint64_t bounds) { return static_cast<int64_t>(bounds >> 32); }

    /// Spins for a short wait. A long one may mean that the task's thread needs this CPU.
    static void relax(int64_t spins) {
        constexpr int kPatience = 512;
        if (spins >= kPatience) return std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }

    Range* ranges_ = nullptr;
    int workers_ = 0;
    Clock::time_point finished_at_;
    std::atomic<int64_t> pending_ = 0;
};

}  // namespace moeq::cpu
