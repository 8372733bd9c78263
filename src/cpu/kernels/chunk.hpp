#pragma once

#include "cpu/path.hpp"
#include "support/arithmetic.hpp"

namespace moeq::cpu {

/// The columns of a packed panel that are in the first-level cache together.
struct Chunk {
    const uint8_t* data;
    int64_t first_col;
    int blocks;
    const float* scales;  ///< As in Panel.
    int scale_shift;

    template <class W>
    MOEQ_INLINE const uint8_t* block(int64_t index) const {
        return data + index * W::kBlockBytes * kPanelRows;
    }
};

/// Pulls a range of memory into the second-level cache, an equal share at each tick. Spreading the requests over the
/// arithmetic keeps DRAM busy throughout; the hardware prefetcher alone stops at every page.
template <class Isa>
class Prefetcher {
  public:
    MOEQ_INLINE Prefetcher(const uint8_t* from, int64_t bytes, int ticks)
        : at_(from), share_(ceil_div(static_cast<uint32_t>(bytes), ticks)) {}

    MOEQ_INLINE void tick() {
        uint32_t offset = 0;
        do {
            __builtin_prefetch(at_ + offset, 0, 2);
            offset += 64;
        } while (offset < share_);
        at_ += share_;
    }

  private:
    const uint8_t* at_;
    uint32_t share_;
};

}  // namespace moeq::cpu
