#pragma once

#include <optional>

#include "moeq/layer.hpp"
#include "support/arithmetic.hpp"
#include "support/errors.hpp"

namespace moeq {

/// The host's available memory, if these options pack into it.
std::optional<int64_t> room_for_packing(const Options& options);

/// The system grants memory that it does not have and kills the process later, so ask first.
inline void check_fits(int number, int64_t needed, std::optional<int64_t> available) {
    if (available && needed > *available) {
        fail(Status::out_of_memory, "layer ", number, " needs ", ceil_div(needed, 1 << 20), " MiB packed, and ",
             *available >> 20, " MiB are available; without repacking it runs from the file");
    }
}

}  // namespace moeq
