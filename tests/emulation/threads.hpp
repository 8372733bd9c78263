#pragma once

// Runs a kernel's blocks on the host, one after another, with a fiber for each thread.
//
// A warp runs for as long as it can before another gets a turn, and blocks take their warps in either order, so a
// missing barrier shows as a wrong result. Shared memory starts as NaN and has its exact size, for AddressSanitizer.

#include <cstdint>
#include <functional>
#include <span>

namespace moeq::emulation {

struct Block {
    int index = 0;
    int count = 0;
    int threads = 0;
    /// The one that is running.
    int thread = 0;
    std::span<uint8_t> shared;
    bool waited_for_earlier_kernels = false;
};

extern Block block;
/// Which instructions kernels find: 80, 90 or 120.
extern int architecture;

/// `check_block` is called as each ends.
void run_grid(int blocks, int thread_count, int shared_bytes, const std::function<void()>& kernel,
              void (*check_block)());

/// Reports a kernel's misuse of the GPU, and aborts.
[[noreturn]] void fault(const char* what);

/// Lets other threads run until the word changes.
void wait_for_change(const uint32_t& word);

/// Waits for the `size` threads of this one's warp, group of four warps, or (with 0) block. The last to come calls
/// `combine` with the `mine` of each. They must all bring the same `combine`.
void meet(int size, void* mine, void (*combine)(void* const* all));

}  // namespace moeq::emulation
