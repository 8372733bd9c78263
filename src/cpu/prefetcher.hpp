#pragma once

#include <cstdint>

#include "support/arithmetic.hpp"

namespace moeq::cpu {

/// Pulls a range of memory into cache, an equal share at each tick. Spreading the requests over the arithmetic keeps
/// DRAM busy throughout; the hardware prefetcher alone stops at every page.
///
/// With `two_streams` it advances both halves of the range together if they are on different pages. Intel's cores read
/// a tenth faster that way, and AMD's no faster.
class Prefetcher {
  public:
    /// How many bytes to stay ahead of the arithmetic. With less, a small format waits for DRAM at every chunk.
    MOEQ_INLINE static constexpr int lead(bool two_streams) { return two_streams ? 4000 : 8000; }

    MOEQ_INLINE Prefetcher() = default;
    MOEQ_INLINE Prefetcher(const uint8_t* from, int64_t bytes, int64_t ticks, bool two_streams) : at_(from) {
        const bool halves = two_streams && bytes >= 8192;
        partner_ = halves ? bytes / 2 : 64;
        step_ = halves ? 64 : 128;
        share_ = ceil_div(static_cast<uint32_t>(halves ? bytes / 2 : bytes), ticks);
    }

    /// Into the first-level cache, or no further than the second if the first is busy with other things.
    template <int Level>
    MOEQ_INLINE void tick() {
        int64_t offset = 0;
        do {
            __builtin_prefetch(at_ + offset, 0, 4 - Level);
            __builtin_prefetch(at_ + offset + partner_, 0, 4 - Level);
            offset += step_;
        } while (offset < share_);
        at_ += share_;
    }

  private:
    const uint8_t* at_ = nullptr;
    int64_t partner_ = 0;  // lines are requested in pairs this far apart
    int64_t step_ = 0;
    int64_t share_ = 0;
};

}  // namespace moeq::cpu
