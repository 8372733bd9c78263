#pragma once

// The layout that weights are packed in. CPU kernels read it as it is, and GPUs start from it.

#include <cstdint>

#include "formats/row_layout.hpp"
#include "support/compiler.hpp"

namespace moeq::panels {

/// Kernels work on panels of this many weight rows. In a packed panel the blocks follow each other, and each unit of
/// a block stands beside the same unit of the other rows: what was at offset o of a block is at o * kPanelRows.
inline constexpr int kPanelRows = 32;

inline constexpr int kWholeRowGroup = 1 << 30;

/// How a bank's side scales lie.
struct ScaleLayout {
    ScaleType type;
    int64_t row_stride;  ///< 0 if a panel's rows share their scales.
    int64_t col_stride;
    int group_cols;  ///< kWholeRowGroup if there is one group.
    int groups;
    int usual_zero;  ///< For weights that have no `zeros`.
    int zero_bytes;  ///< Of one of those: 1 for a zero point, and more for a bias of `type`.
};

/// All null unless the format's kernels take side scales.
struct PanelScales {
    const ScaleLayout* layout;
    const uint8_t* data;
    const uint8_t* zeros;        ///< [group][row], or null.
    const int32_t* group_index;  ///< [col], or null.
};

struct Panel {
    const uint8_t* data;
    const RowLayout* source;  ///< Null if the panel is packed.
    int rows;                 ///< Under kPanelRows only in the last panel of a matrix.
    int64_t cols;
    PanelScales scales;

    MOEQ_INLINE bool packed() const { return source == nullptr; }
    /// What can be fetched in order, of a panel that is not packed.
    MOEQ_INLINE int64_t source_bytes() const {
        return source != nullptr && source->order == Layout::rows ? source->row_stride * rows : 0;
    }
};

/// Writes `bytes` of some rows of a packed panel, from `offset` on, with no gaps.
struct Unpack {
    const uint8_t* panel;
    int first_row;
    int rows;
    int64_t offset;
    int64_t bytes;
    uint8_t* out;
};

/// For one format. Those of every CPU path write the same bytes.
struct Packer {
    void (*panel)(const Panel& source, uint8_t* out);
    void (*unpack)(const Unpack&);
};

}  // namespace moeq::panels
