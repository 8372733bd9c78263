#pragma once

// The tokens of one parallel region: how they are prepared, and which expert multiplies which.

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

#include "cpu/projection.hpp"
#include "quantize/activations.hpp"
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

/// Bytes from one prepared row to the next. An odd number of cache lines spreads a tile's rows over the cache's sets.
inline int64_t prepared_stride(Arithmetic arithmetic, int64_t cols) {
    return (ceil_div(ceil_div(cols, kStepCols) * kStepBytes[arithmetic], 64) | 1) * 64;
}

/// Cuts each expert's rows into runs whose tokens stay in the second-level cache while the weights stream past.
class Runs {
  public:
    Runs(const Assignment& assignment, int64_t token_bytes) : assignment_(assignment) {
        constexpr int64_t kCacheBytes = 512 << 10;
        longest_ = static_cast<int>(std::clamp<int64_t>(kCacheBytes / token_bytes / kTile, 1, kLongestRun / kTile));
        longest_ *= kTile;
    }

    /// For the worst routing, so that the scratch does not grow from call to call.
    int64_t most() const {
        return std::min<int64_t>(std::ssize(assignment_.expert_begin), assignment_.slots) +
               assignment_.slots / longest_;
    }
    void carve(Carver& carver) { runs_ = carver.take<Run>(most()); }

    void cut() {
        const auto& begin = assignment_.expert_begin;
        for (int32_t expert = 0; expert + 1 < std::ssize(begin); ++expert) {
            for (int32_t row = begin[expert]; row < begin[expert + 1]; row += runs_[count_++].count) {
                const int32_t rest = begin[expert + 1] - row;
                const int32_t even = round_up(ceil_div(rest, ceil_div(rest, longest_)), kTile);
                runs_[count_] = {expert, row, std::min(rest, even)};
            }
        }
    }

    int64_t size() const { return count_; }
    const Run& operator[](int64_t index) const { return runs_[index]; }

  private:
    /// Cuts fall on multiples of this, to fill register tiles.
    static constexpr int kTile = 24;

    const Assignment& assignment_;
    int longest_;
    Run* runs_ = nullptr;
    int64_t count_ = 0;
};

/// A matrix of tokens, converted once to each arithmetic that will read it.
class PreparedTokens {
  public:
    /// Each row of x serves `slots_per_row` consecutive slots.
    PreparedTokens(const ConstMatrix& x, int64_t slots_per_row)
        : x_(x), slots_per_row_(static_cast<int32_t>(slots_per_row)) {}

    void want(const Projection& reader) {
        strides_[reader.arithmetic()] = prepared_stride(reader.arithmetic(), x_.cols);
        if (reader.arithmetic() == kFloat) rounding_ = reader.rounding();
    }
    int64_t bytes_per_token() const { return std::accumulate(strides_, strides_ + kArithmetics, int64_t{0}); }
    void carve(Carver& carver) {
        for (int a = 0; a < kArithmetics; ++a) rows_[a] = carver.take<uint8_t>(x_.rows * strides_[a]);
    }

    void prepare(const Path& path, int64_t row) const {
        for (int a = 0; a < kArithmetics; ++a) {
            if (strides_[a] == 0) continue;
            path.arithmetics[a]->prepare(x_.at(row), x_.dtype, x_.cols, rows_[a] + row * strides_[a]);
        }
        if (rounding_ != Precision::f32) {
            round_activations(rounding_, reinterpret_cast<float*>(rows_[kFloat] + row * strides_[kFloat]), x_.cols);
        }
    }

    /// The token of each row of a run.
    void gather(Arithmetic arithmetic, const Assignment& assignment, const Run& run, const void** tokens) const {
        for (int i = 0; i < run.count; ++i) {
            tokens[i] = rows_[arithmetic] + assignment.slot(run.first_row + i) / slots_per_row_ * strides_[arithmetic];
        }
    }

  private:
    ConstMatrix x_;
    int32_t slots_per_row_;
    Precision rounding_ = Precision::f32;
    int64_t strides_[kArithmetics] = {};
    uint8_t* rows_[kArithmetics] = {};
};

/// How many of `tokens` go through one parallel region, so that scratch stays bounded. The chunks come out even.
inline int64_t chunk_tokens(int64_t tokens, int64_t scratch_per_token) {
    constexpr int64_t kScratchBytes = 96 << 20;
    constexpr int64_t kMostTokens = 2048;
    const int64_t most = std::clamp<int64_t>(kScratchBytes / scratch_per_token, 1, kMostTokens);
    return tokens == 0 ? 1 : ceil_div(tokens, ceil_div(tokens, most));
}

}  // namespace moeq::cpu
