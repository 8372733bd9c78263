#include "moe/expert_map.hpp"

#include <algorithm>

#include "moe/arguments.hpp"

namespace moeq {

ExpertMap::ExpertMap(std::span<const int32_t> map, int64_t experts, bool may_drop) : ExpertMap(experts) {
    if (map.empty()) return;
    for (size_t id = 0; id < map.size(); ++id) {
        require(map[id] >= 0 && map[id] < experts, "expert_map[", id, "] is ", map[id], ", and must be from 0 to ",
                experts - 1);
    }
    ids_ = std::ssize(map);
    table_.assign(map.begin(), map.end());
    std::vector<int32_t> named = table_;
    std::ranges::sort(named);
    named.erase(std::unique(named.begin(), named.end()), named.end());
    if (!may_drop || std::ssize(named) == experts) return;
    kept_ = std::move(named);
    experts_ = std::ssize(kept_);
    for (int32_t& entry : table_) entry = static_cast<int32_t>(std::ranges::lower_bound(kept_, entry) - kept_.begin());
}

void ExpertMap::check_mask(std::span<const uint8_t> mask) const {
    require(mask.empty() || std::ssize(mask) == ids_, "mask has ", mask.size(), " values, and there are ", ids_,
            " experts");
}

void ExpertMap::write_masked(std::span<const uint8_t> mask, int32_t* table) const {
    for (int64_t id = 0; id < ids_; ++id) table[id] = mask[id] != 0 ? -1 : (*this)[id];
}

std::vector<int32_t> ExpertMap::apply(const ConstMatrix& ids, std::span<const uint8_t> mask) const {
    std::vector<int32_t> experts(ids.rows * ids.cols);
    for (int64_t slot = 0; slot < std::ssize(experts); ++slot) {
        const int64_t id = integer_at(ids, slot / ids.cols, slot % ids.cols);
        experts[slot] = id < 0 || (!mask.empty() && mask[id] != 0) ? -1 : (*this)[id];
    }
    return experts;
}

}  // namespace moeq
