#pragma once

#include <cstdint>

#include "support/arithmetic.hpp"

namespace moeq::cpu {

/// Pulls a range of memory into cache, an equal share at each tick. Spreading the requests over the arithmetic keeps
/// DRAM busy throughout; the hardware prefetcher alone stops at every page.
///
/// An eager one advances both halves of the range together if they are on different pages, and may fill the
/// first-level cache. Intel's cores read a tenth faster that way, and AMD's a fifth slower.
class Prefetcher {
  public:
    MOEQ_INLINE Prefetcher() = default;
    MOEQ_INLINE Prefetcher(const uint8_t* from, int64_t bytes, int64_t ticks, bool eager) : at_(from), eager_(eager) {
        const bool halves = eager && bytes >= 8192;
        partner_ = halves ? bytes / 2 : 64;
        step_ = halves ? 64 : 128;
        share_ = ceil_div(static_cast<uint32_t>(halves ? bytes / 2 : bytes), ticks);
    }

    /// Into the first-level cache, or no further than the second if the first is busy with other things.
    template <int Level>
    MOEQ_INLINE void tick() {
        if (Level == 1 && !eager_) return request<2>();
        request<Level>();
    }

  private:
    template <int Level>
    MOEQ_INLINE void request() {
        int64_t offset = 0;
        do {
            __builtin_prefetch(at_ + offset, 0, 4 - Level);
            __builtin_prefetch(at_ + offset + partner_, 0, 4 - Level);
            offset += step_;
        } while (offset < share_);
        at_ += share_;
    }

    const uint8_t* at_ = nullptr;
    int64_t partner_ = 0;  // lines are requested in pairs this far apart
    int64_t step_ = 0;
    int64_t share_ = 0;
    bool eager_ = false;
};

}  // namespace moeq::cpu
