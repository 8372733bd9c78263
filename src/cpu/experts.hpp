#pragma once

#include <optional>
#include <vector>

#include "cpu/batch.hpp"
#include "cpu/projection.hpp"
#include "support/stopwatch.hpp"

namespace moeq::cpu {

/// A bias for each row of each expert, with zeros up to whole panels.
class PanelBias {
  public:
    PanelBias(std::span<const float> bias, const Shape& shape);

    /// Null if there is no bias.
    const float* at(int64_t expert, int64_t panel) const {
        return values_.empty() ? nullptr : &values_[expert * stride_ + panel * kPanelRows];
    }

  private:
    int64_t stride_;
    std::vector<float> values_;
};

struct ExpertLayer {
    std::optional<Projection> gate;
    Projection up;
    Projection down;
    PanelBias gate_bias;
    PanelBias up_bias;
    PanelBias down_bias;
    Activation activation;
    bool weight_before_expert;

    int64_t scratch_per_token(int64_t slots_per_token) const;

    /// One chunk of tokens, in one parallel region. All of x is read before any of y is written.
    /// The sums start from `base`, [tokens, hidden], unless it is null.
    void run(Device& device, ConstMatrix x, const Assignment& assignment, const float* weight_of_row, const float* base,
             Matrix y, Stopwatch& watch) const;
};

}  // namespace moeq::cpu
