#include "moe/plan.hpp"

#include <algorithm>
#include <numeric>

#include "moe/arguments.hpp"

namespace moeq {

Plan::Plan(ScratchPool& pool, const ConstMatrix& ids, const ExpertMap& map, std::span<const uint8_t> mask)
    : lease_(pool,
             [&](Carver& carver) {
                 expert_begin_ = carver.take<int32_t>(map.experts() + 3);
                 masked_table_ = carver.take<int32_t>(map.ids());
                 slot_of_row_ = carver.take<int32_t>(ids.rows * ids.cols);
                 gathered_ = carver.take<float>(ids.rows * ids.cols);
             }),
      assignment_{{expert_begin_, static_cast<size_t>(map.experts() + 1)}, slot_of_row_, ids.rows * ids.cols} {
    const int64_t experts = map.experts();
    if (!mask.empty()) map.write_masked(mask, masked_table_);
    // Empty slots sort last, as if they had an expert of their own.
    const auto for_each_slot = [&](auto visit) {
        for (int64_t token = 0; token < ids.rows; ++token) {
            for (int64_t col = 0; col < ids.cols; ++col) {
                int64_t id = integer_at(ids, token, col);
                if (id >= 0) id = mask.empty() ? map[id] : masked_table_[id];
                visit(id >= 0 ? id : experts, static_cast<int32_t>(token * ids.cols + col));
            }
        }
    };
    // Counted two places up, so that after the scan entry e + 1 is expert e's first row, and after placing, its end.
    std::fill_n(expert_begin_, experts + 3, 0);
    for_each_slot([&](int64_t id, int32_t /*slot*/) { ++expert_begin_[id + 2]; });
    std::partial_sum(expert_begin_, expert_begin_ + experts + 3, expert_begin_);
    for_each_slot([&](int64_t id, int32_t slot) { slot_of_row_[expert_begin_[id + 1]++] = slot; });
}

const float* Plan::gather(const ConstMatrix& per_slot) {
    const auto cols = static_cast<int32_t>(per_slot.cols);
    for (int32_t row = 0; row < assignment_.expert_begin.back(); ++row) {
        gathered_[row] = float_at(per_slot, slot_of_row_[row] / cols, slot_of_row_[row] % cols);
    }
    return gathered_;
}

}  // namespace moeq
