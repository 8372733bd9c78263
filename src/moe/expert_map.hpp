#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moeq/matrix.hpp"

namespace moeq {

/// The rows of [experts, ...] that belong to some experts. Empty stays empty.
template <class T>
std::vector<T> select_experts(std::span<const T> all, int64_t count, std::span<const int32_t> experts) {
    const size_t each = all.size() / count;
    std::vector<T> some;
    for (const int32_t expert : experts) {
        const std::span own = all.subspan(expert * each, each);
        some.insert(some.end(), own.begin(), own.end());
    }
    return some;
}

/// From the ids of a call to the experts that an operator holds.
class ExpertMap {
  public:
    /// For ids that mean themselves.
    explicit ExpertMap(int64_t experts) : ids_(experts), experts_(experts) {}
    /// Checks `ExpertsConfig::expert_map`. If `may_drop`, the operator holds only the experts that it names.
    ExpertMap(std::span<const int32_t> map, int64_t experts, bool may_drop);

    int64_t ids() const { return ids_; }
    int64_t experts() const { return experts_; }
    /// Which experts of the source are held. Empty if all are.
    std::span<const int32_t> kept() const { return kept_; }
    /// Each id's position among those held. Empty if that is the id.
    std::span<const int32_t> table() const { return table_; }
    int32_t operator[](int64_t id) const { return table_.empty() ? static_cast<int32_t>(id) : table_[id]; }

    void check_mask(std::span<const uint8_t> mask) const;
    /// Writes the table, with -1 for the ids that the mask has.
    void write_masked(std::span<const uint8_t> mask, int32_t* table) const;
    /// The expert of each slot, or -1. The ids and the mask must have passed their checks.
    std::vector<int32_t> apply(const ConstMatrix& ids, std::span<const uint8_t> mask) const;

  private:
    int64_t ids_;
    int64_t experts_;
    std::vector<int32_t> kept_;
    std::vector<int32_t> table_;
};

}  // namespace moeq
