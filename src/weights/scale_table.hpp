#pragma once

#include <cstdint>
#include <vector>

#include "moeq/weights.hpp"
#include "threads/workers.hpp"
#include "weights/panel.hpp"
#include "weights/panel_array.hpp"

namespace moeq::panels {

/// A bank's side scales, zero points or biases, and group index, as kernels read them.
///
/// A copy has [group][row] for each panel, in the source's type, with one row for all if a panel lies in one block.
class ScaleTable {
  public:
    ScaleTable() = default;
    /// Without `copy`, scales that are a sizable part of the weights stay where they are. The weights must be valid.
    ScaleTable(const Weights& weights, const Workers& workers, bool copy);

    /// What a copy holds.
    static int64_t copied_bytes(const Weights& weights);
    int64_t bytes() const { return scales_.bytes() + zeros_.bytes() + 4 * std::ssize(group_index_); }

    PanelScales panel(int64_t expert, int64_t index) const {
        if (layout_.groups == 0) return {};
        return {&layout_, scales_.empty() ? in_source_[expert] + index * panel_stride_ : scales_.at(expert, index),
                zeros_.empty() ? nullptr : zeros_.at(expert, index), group_index(expert).data()};
    }

    /// Scales that stay in their source can move with their expert. This is a panel's, packed, and otherwise 0.
    int64_t moved_panel_bytes() const { return packed_layout_.groups * packed_layout_.col_stride; }
    /// Of an expert whose scales are at `moved`, as in the source or packed. Null if they have not moved.
    PanelScales panel(int64_t expert, int64_t index, const uint8_t* moved, bool packed) const {
        PanelScales found = panel(expert, index);
        if (moved == nullptr) return found;
        found.data = moved + index * (packed ? moved_panel_bytes() : panel_stride_);
        if (packed) found.layout = &packed_layout_;
        return found;
    }
    /// Writes this panel's part of `moved`.
    void pack_moved(const Panel& source, int64_t index, uint8_t* moved) const;

    const PanelArray& scales() const { return scales_; }
    const PanelArray& zeros() const { return zeros_; }
    std::span<const int32_t> group_index(int64_t expert) const {
        return group_index_.empty() ? std::span<const int32_t>() : std::span(&group_index_[expert * cols_], cols_);
    }

  private:
    ScaleLayout layout_ = {};
    ScaleLayout packed_layout_ = {};
    std::vector<const uint8_t*> in_source_;  // each expert's, if there is no copy
    int64_t panel_stride_ = 0;
    int64_t cols_ = 0;
    PanelArray scales_;
    PanelArray zeros_;
    std::vector<int32_t> group_index_;
};

}  // namespace moeq::panels
