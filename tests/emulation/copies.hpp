#pragma once

// Asynchronous copies into shared memory. The target turns to NaN when a copy starts, and gets its bytes only when a
// thread waits for them, so that reading too early and overwriting too early both show.

#include <cstdint>

namespace moeq::emulation {

struct Barrier {
    /// Goes up by one when a phase's copies are committed, and again when they have landed.
    uint32_t half_phases;
    uint32_t unused;
};

void start_copy(uint8_t* to, const uint8_t* from, int bytes, Barrier* barrier);
void commit_copies(Barrier* barrier, int bytes);
void wait_for_copies(Barrier* barrier, int parity);
void check_no_copies_are_left();

}  // namespace moeq::emulation
