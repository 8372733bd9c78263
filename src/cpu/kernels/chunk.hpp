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

}  // namespace moeq::cpu
