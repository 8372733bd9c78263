#pragma once

#include <optional>

#include "moeq/layer.hpp"
#include "support/arithmetic.hpp"
#include "support/errors.hpp"

namespace moeq {

/// The system grants memory that it does not have and kills the process later, so ask first.
inline void check_fits(int number, const LayerWeights& layer, std::optional<int64_t> available) {
    const int64_t needed = layer.packed_bytes();
    if (available && needed > *available) {
        fail(Status::out_of_memory, "layer ", number, " needs ", ceil_div(needed, 1 << 20), " MiB packed, and ",
             *available >> 20, " MiB are available; without repacking it runs from the file");
    }
}

}  // namespace moeq
