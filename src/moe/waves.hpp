#pragma once

// Calls whose experts come from a cache, a wave at a time. The bits are those of a call that has all its experts.

#include "cpu/experts.hpp"
#include "moe/context.hpp"

namespace moeq {

/// Tokens that go through a layer together, and so share each read of an expert.
int64_t tokens_to_stream(int64_t tokens, int64_t hidden);

/// `ids` are i32 with no gaps, and name the experts themselves. `base` may be null.
void run_in_waves(Context::State& context, const cpu::ExpertLayer& layer, const float* base, const ConstMatrix& x,
                  const ConstMatrix& ids, const ConstMatrix& weights, const Matrix& y, Stopwatch& watch);

/// Calls `run(mask)` for each wave of the ids' experts, with 1 in the mask for those outside it.
void for_each_wave(Context::State& context, const Bank& bank, const ConstMatrix& ids,
                   const std::function<void(std::span<const uint8_t> mask)>& run);

}  // namespace moeq
