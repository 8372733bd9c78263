#pragma once

// How an expert layer is cut into tasks. No choice here changes a bit of the result.

#include <algorithm>

#include "cpu/path.hpp"
#include "cpu/phase.hpp"

namespace moeq::cpu {

class ExpertsSchedule {
  public:
    struct Sizes {
        int64_t tokens;
        int64_t slots;
        int64_t up_panels;
        int64_t down_panels;
        int64_t intermediate_bytes;  ///< Of a slot.
        bool gated;
    };

    ExpertsSchedule(const Team& team, const Sizes& sizes)
        : team_(team),
          sizes_(sizes),
          gate_apart_(sizes.gated && too_few(sizes.slots * sizes.up_panels)),
          products_first_(choose_products_first()),
          strip_panels_(choose_strip_panels()) {}

    /// Whether gate and up are tasks of their own, and the later of the two applies the activation.
    bool gate_apart() const { return gate_apart_; }
    /// Whether the down products are a phase of their own, so that strips only add.
    bool products_first() const { return products_first_; }
    int64_t strip_panels() const { return strip_panels_; }

    void carve(Carver& carver) {
        for (Phase* phase : {&prepare, &gate_up, &round, &products, &strips}) phase->carve(carver, team_);
    }

    /// Returns the number of workers.
    int start(int64_t runs, bool rounds) {
        const auto slices = [&](int64_t count, int64_t times = 1, int64_t together = 1) {
            return [=, this](int p) { return ceil_div(team_.slice(p, count).size() * times, together); };
        };
        const int up_tasks = gate_apart_ ? 2 : 1;
        const int workers = workers_for(team_, runs * std::max(up_tasks * sizes_.up_panels, sizes_.down_panels));
        prepare.start(workers, 1, slices(sizes_.tokens));
        gate_up.start(workers, runs, slices(sizes_.up_panels, up_tasks));
        round.start(workers, rounds ? 1 : 0, slices(runs));
        products.start(workers, products_first_ ? runs : 0, slices(sizes_.down_panels));
        strips.start(workers, 1, slices(sizes_.down_panels, 1, strip_panels_));
        return workers;
    }

    Phase prepare, gate_up, round, products, strips;

  private:
    static constexpr int64_t kTasksPerThread = 4;

    bool too_few(int64_t tasks) const { return team_.threads() > 1 && tasks < kTasksPerThread * team_.threads(); }

    /// Storing the products of many slots costs memory traffic, so it is for when a fifth of the threads would idle.
    bool choose_products_first() const {
        constexpr int64_t kFewSlots = 256, kMostBytes = 64 << 20;
        const int64_t panels = sizes_.down_panels;
        if (sizes_.slots <= kFewSlots) return too_few(panels);
        return 5 * panels < 4 * round_up(panels, team_.threads()) &&
               sizes_.slots * panels * static_cast<int64_t>(sizeof(TileRow)) <= kMostBytes;
    }

    /// Every strip reads the whole down input. While that fits in cache, narrow strips balance best; after that they
    /// are as wide as the cache can hold their sums.
    int64_t choose_strip_panels() const {
        constexpr int64_t kCacheBytes = 512 << 10;
        if (sizes_.slots * sizes_.intermediate_bytes <= kCacheBytes / 2) return 1;
        const int64_t cached = kCacheBytes / (sizes_.tokens * static_cast<int64_t>(sizeof(TileRow)));
        return std::max<int64_t>(1, std::min(cached, sizes_.down_panels / (kTasksPerThread * team_.threads())));
    }

    const Team& team_;
    Sizes sizes_;
    bool gate_apart_;
    bool products_first_;
    int64_t strip_panels_;
};

}  // namespace moeq::cpu
