#pragma once

#include <cstdint>
#include <span>

#include "support/compiler.hpp"

namespace moeq {

/// Multiplies each run of `block` values by Sylvester's Hadamard matrix, over the square root of its size. That is its
/// own inverse. `block` is a power of two that divides the count, or 0 for no change.
MOEQ_TOOLS_API void rotate_by_hadamard(std::span<float> values, int64_t block);

}  // namespace moeq
