#include "emulation/threads.hpp"

#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

namespace moeq::emulation {

Block block;
int architecture = 90;

namespace {

namespace context = boost::context;

constexpr int kMostThreads = 1024, kWarp = 32;

struct Thread {
    context::fiber fiber;  ///< Its own while it rests, and the scheduler's while it runs.
    bool done = true;
    const uint32_t* awaited = nullptr;
    uint32_t awaited_was = 0;
};

struct Meeting {
    int arrived = 0;
    uint32_t generation = 0;
    void (*combine)(void* const*) = nullptr;
};

/// The fibers last for ever, so that nothing has to unwind them.
Thread* const threads = new Thread[kMostThreads];  // NOLINT(*-owning-memory)
const std::function<void()>* current_kernel = nullptr;
void* offers[kMostThreads];
Meeting of_warps[kMostThreads / kWarp], of_groups[kMostThreads / kWarp / 4], of_block;

void rest(Thread& thread) { thread.fiber = std::move(thread.fiber).resume(); }

context::fiber make_fiber(Thread& thread) {
    return {std::allocator_arg, context::protected_fixedsize_stack(256 << 10),
            [&thread](context::fiber&& scheduler) -> context::fiber {
                thread.fiber = std::move(scheduler);
                for (;; rest(thread)) {
                    (*current_kernel)();
                    thread.done = true;
                }
            }};
}

/// Returns whether any of its threads could run.
bool run_warp(int warp, int& unfinished) {
    bool ran = false;
    for (bool again = true; again;) {
        again = false;
        for (int index = warp * kWarp; index < (warp + 1) * kWarp; ++index) {
            Thread& thread = threads[index];
            if (thread.done || (thread.awaited != nullptr && *thread.awaited == thread.awaited_was)) continue;
            thread.awaited = nullptr;
            block.thread = index;
            context::fiber own = std::move(thread.fiber).resume();
            thread.fiber = std::move(own);
            unfinished -= thread.done ? 1 : 0;
            ran = again = true;
        }
    }
    return ran;
}

void run_block() {
    for (Thread& thread : std::span(threads, block.threads)) {
        if (!thread.fiber) thread.fiber = make_fiber(thread);
        thread.done = false;
    }
    const int warps = block.threads / kWarp;
    for (int unfinished = block.threads; unfinished > 0;) {
        bool ran = false;
        for (int turn = 0; turn < warps; ++turn)
            ran |= run_warp(block.index % 2 == 0 ? turn : warps - 1 - turn, unfinished);
        if (!ran) fault("threads wait for others that will never come");
    }
}

}  // namespace

void fault(const char* what) {
    std::fprintf(stderr, "GPU fault in block %d, thread %d: %s\n", block.index, block.thread, what);
    std::abort();
}

void run_grid(int blocks, int thread_count, int shared_bytes, const std::function<void()>& kernel,
              void (*check_block)()) {
    constexpr std::align_val_t kAlignment{1024};
    if (thread_count <= 0 || thread_count > kMostThreads || thread_count % kWarp != 0) fault("not whole warps");
    const std::span shared(static_cast<uint8_t*>(operator new(shared_bytes, kAlignment)), shared_bytes);
    current_kernel = &kernel;
    for (int index = 0; index < blocks; ++index) {
        std::memset(shared.data(), 0xFF, shared.size());
        block = {index, blocks, thread_count, 0, shared};
        run_block();
        check_block();
    }
    operator delete(shared.data(), kAlignment);
}

void wait_for_change(const uint32_t& word) {
    Thread& thread = threads[block.thread];
    thread.awaited = &word;
    thread.awaited_was = word;
    rest(thread);
}

void meet(int size, void* mine, void (*combine)(void* const* all)) {
    const int group = size == 0 ? 0 : block.thread / size;
    Meeting& meeting = size == 0 ? of_block : (size == kWarp ? of_warps : of_groups)[group];
    if (meeting.arrived != 0 && meeting.combine != combine) fault("threads met at different instructions");
    meeting.combine = combine;
    offers[block.thread] = mine;
    if (++meeting.arrived < (size == 0 ? block.threads : size)) return wait_for_change(meeting.generation);
    if (combine != nullptr) combine(offers + group * size);
    meeting.arrived = 0;
    ++meeting.generation;
}

}  // namespace moeq::emulation
