#pragma once

#include <cstdint>

#include "cpu/batch.hpp"
#include "moe/expert_map.hpp"
#include "moeq/matrix.hpp"
#include "support/scratch.hpp"

namespace moeq {

/// Sorts slots by expert: histogram, scan, place. Slot s of token t is number t * ids.cols + s.
///
/// Every slot that is not empty gets one row. An expert's rows are contiguous, and in the order of their slots.
class Plan {
  public:
    static constexpr int64_t kBytesPerSlot = sizeof(int32_t) + sizeof(float);

    /// The ids and the mask must have passed their checks. The mask is read once.
    Plan(ScratchPool& pool, const ConstMatrix& ids, const ExpertMap& map, std::span<const uint8_t> mask = {});

    const cpu::Assignment& assignment() const { return assignment_; }
    std::span<const int32_t> empty_slots() const {
        return {slot_of_row_ + assignment_.expert_begin.back(), slot_of_row_ + assignment_.slots};
    }
    /// Copies each row's element of a matrix shaped like the ids. The result lives as long as the plan.
    const float* gather(const ConstMatrix& per_slot);

  private:
    int32_t* expert_begin_ = nullptr;
    int32_t* slot_of_row_ = nullptr;
    float* gathered_ = nullptr;
    int32_t* masked_table_ = nullptr;
    ScratchPool::Lease lease_;
    cpu::Assignment assignment_;
};

}  // namespace moeq
