#pragma once

#include <cstdint>
#include <vector>

#include "cpu/device.hpp"
#include "cpu/path.hpp"
#include "moeq/weights.hpp"
#include "support/pages.hpp"

namespace moeq::cpu {

/// A bank's side scales, zero points and group index, as kernels read them.
///
/// A copy is [expert][panel][group][row], in the source's type, with one row for all if a panel lies in one block.
class ScaleTable {
  public:
    ScaleTable() = default;
    /// Without `copy`, scales that are a sizable part of the weights stay where they are. The weights must be valid.
    ScaleTable(const Weights& weights, const Device& device, bool copy);

    /// What a copy holds.
    static int64_t copied_bytes(const Weights& weights);
    int64_t bytes() const { return bytes_; }

    PanelScales panel(int64_t expert, int64_t index) const {
        if (experts_.empty()) return {};
        const uint8_t* zeros = zeros_.data();
        return {&layout_, experts_[expert] + index * panel_stride_,
                zeros != nullptr ? zeros + (expert * panels_ + index) * layout_.groups * kPanelRows : nullptr,
                group_index_.empty() ? nullptr : &group_index_[expert * cols_]};
    }

  private:
    ScaleLayout layout_ = {};
    std::vector<const uint8_t*> experts_;
    int64_t panel_stride_ = 0;
    int64_t panels_ = 0;
    int64_t cols_ = 0;
    int64_t bytes_ = 0;
    Pages scales_;
    Pages zeros_;
    std::vector<int32_t> group_index_;
};

}  // namespace moeq::cpu
