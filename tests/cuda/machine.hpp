#pragma once

// What the CUDA tests need to know about what they run on. hardware.cpp answers for a GPU, and emulation/runtime.cpp
// for the emulation.

#include <string>
#include <vector>

namespace moeq::test {

bool is_emulated();
std::vector<std::string> gpu_kinds();
void select_gpu(const std::string& kind);

/// What goes wrong in the emulation.
struct Faults {
    /// Allocations that succeed before one fails, or -1.
    int allocations_left = -1;
    bool device_is_lost = false;
    bool pinning_is_refused = false;
    bool wgmma_is_wrong = false;
    bool bulk_copies_are_wrong = false;
    bool dependent_launches_are_dropped = false;
};

inline Faults faults;

}  // namespace moeq::test
