#pragma once

// The tokens of one parallel region: which expert multiplies which.

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

#include "cpu/projection.hpp"
#include "support/errors.hpp"
#include "support/scratch.hpp"

namespace moeq::cpu {

/// Slots sorted by expert. Expert e has rows expert_begin[e] to expert_begin[e + 1], and each row stands for a slot.
struct Assignment {
    std::span<const int32_t> expert_begin;
    const int32_t* slot_of_row;  ///< Null if row and slot are the same.
    int64_t slots;               ///< Empty ones included.

    int32_t slot(int32_t row) const { return slot_of_row != nullptr ? slot_of_row[row] : row; }
};

/// Rows of one expert that a kernel takes together.
struct Run {
    int32_t expert;
    int32_t first_row;
    int32_t count;
};

inline constexpr int kLongestRun = 72;

/// Runs are as long as lets their tokens stay in the second-level cache while the weights stream past.
struct RunLimit {
    int longest = kLongestRun;
    int multiple = 24;  ///< Cuts fall on multiples of this, to fill register tiles.

    /// Makes it short enough for this projection too.
    void fit(const Projection& projection) {
        const Method& method = projection.method(kLongestRun);
        const int tile = method.stacked ? kTileTokens : RunLimit().multiple;
        const int64_t tiles = tuning().cache_bytes / prepared_stride(method.arithmetic, projection.shape().cols) / tile;
        const auto most = static_cast<int>(std::clamp<int64_t>(tiles, 1, kLongestRun / tile)) * tile;
        if (most < longest) *this = {most, tile};
    }
    /// Lets the probe overrule the cache.
    RunLimit as_probed(const Probe& probe) const {
        require(probe.tile_tokens <= kLongestRun && (probe.tile_rows == 0 || probe.tile_rows == kPanelRows),
                "a CPU tile has up to ", kLongestRun, " tokens, and ", kPanelRows, " rows");
        return probe.tile_tokens == 0 ? *this : RunLimit{probe.tile_tokens, std::gcd(probe.tile_tokens, multiple)};
    }
};

/// Cuts each expert's rows into runs.
class Runs {
  public:
    Runs(const Assignment& assignment, RunLimit limit) : assignment_(assignment), limit_(limit) {}

    int64_t longest() const { return std::min<int64_t>(limit_.longest, assignment_.slots); }
    /// For the worst routing, so that the scratch does not grow from call to call.
    int64_t most() const {
        return std::min<int64_t>(std::ssize(assignment_.expert_begin), assignment_.slots) +
               assignment_.slots / limit_.longest;
    }
    void carve(Carver& carver) { runs_ = carver.take<Run>(most()); }

    void cut() {
        const auto& begin = assignment_.expert_begin;
        for (int32_t expert = 0; expert + 1 < std::ssize(begin); ++expert) {
            for (int32_t row = begin[expert]; row < begin[expert + 1]; row += runs_[count_++].count) {
                const int32_t rest = begin[expert + 1] - row;
                const int32_t even = round_up(ceil_div(rest, ceil_div(rest, limit_.longest)), limit_.multiple);
                runs_[count_] = {expert, row, std::min(rest, even)};
            }
        }
    }

    int64_t size() const { return count_; }
    const Run& operator[](int64_t index) const { return runs_[index]; }

  private:
    const Assignment& assignment_;
    RunLimit limit_;
    Run* runs_ = nullptr;
    int64_t count_ = 0;
};

}  // namespace moeq::cpu
