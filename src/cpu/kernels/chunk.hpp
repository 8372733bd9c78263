#pragma once

#include "cpu/path.hpp"
#include "support/arithmetic.hpp"

namespace moeq::cpu {

/// Float weights get shorter chunks, since they are larger.
template <class F>
inline constexpr int kChunkBlocks = (F::kInteger ? 256 : 128) / F::kBlockCols;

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

/// Pulls a range of memory into cache, an equal share at each tick. Spreading the requests over the arithmetic keeps
/// DRAM busy throughout; the hardware prefetcher alone stops at every page. If the halves of the range are on
/// different pages they advance together, because two streams read faster than one.
template <class Isa>
class Prefetcher {
  public:
    Prefetcher() = default;
    MOEQ_INLINE Prefetcher(const uint8_t* from, int64_t bytes, int64_t ticks) : at_(from) {
        const bool halves = bytes >= 8192;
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
