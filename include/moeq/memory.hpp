#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "moeq/export.h"

namespace moeq {

/// The bytes that this process can still take without swapping or passing a cgroup's limit, where the system tells.
/// The system grants more and kills the process later, so ask before packing a model.
MOEQ_API std::optional<int64_t> spare_memory();

/// Whether a model of this size, none of it loaded yet, leaves plenty of memory even with `PackOptions::widen`.
MOEQ_API bool has_room_to_widen(int64_t model_bytes, std::optional<int64_t> spare = spare_memory());

/// A size such as "24G", "1.5 GiB" or "500000". K, M, G and T are powers of 1000, and with an i, of 1024.
MOEQ_API int64_t parse_bytes(std::string_view text);

/// What a cache of experts holds, and has done since it was made.
struct CacheStats {
    int64_t budget = 0;
    /// Of all the experts that go through it, and of those that it has now.
    int64_t streamed_bytes = 0;
    int64_t held_bytes = 0;
    /// Each expert of each call is one or the other.
    int64_t hits = 0;
    int64_t misses = 0;
    int64_t bytes_read = 0;

    double hit_rate() const { return hits == 0 ? 0 : static_cast<double>(hits) / static_cast<double>(hits + misses); }
};

}  // namespace moeq
