#pragma once

#include <cstdint>
#include <optional>

#include "moeq/export.h"

namespace moeq {

/// The bytes that this process can still take without swapping or passing a cgroup's limit, where the system tells.
/// The system grants more and kills the process later, so ask before packing a model.
MOEQ_API std::optional<int64_t> spare_memory();

}  // namespace moeq
