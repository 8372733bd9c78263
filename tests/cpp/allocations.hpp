#pragma once

// This program's `operator new` counts, and can be made to fail.

#include <atomic>
#include <cstdint>

namespace moeq::test {

inline std::atomic<int64_t> allocations = 0;
/// Those that have not been freed.
inline std::atomic<int64_t> live_allocations = 0;
/// The value of `allocations` at which one throws.
inline std::atomic<int64_t> failing_allocation = -1;

}  // namespace moeq::test
