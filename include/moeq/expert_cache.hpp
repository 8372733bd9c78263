#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "moeq/export.h"
#include "moeq/memory.hpp"
#include "moeq/weights.hpp"

namespace moeq {

namespace stream {
class Cache;
}

/// Addresses that stand for a file's bytes from `offset` on.
struct FileMapping {
    std::filesystem::path path;
    std::span<const std::byte> bytes;
    int64_t offset = 0;
};

/// Holds some of a model's experts, and reads the others from their files as calls need them. `Checkpoint` makes one by
/// itself: this is for a host that has its own loader.
///
/// Copies refer to one cache. Calls from several threads take turns.
class MOEQ_API ExpertCache {
  public:
    /// All that have no budget are one, which takes `default_ram_budget` when it is first used or asked.
    explicit ExpertCache(std::optional<int64_t> budget = {});

    /// Operands for the CPU, from matrices whose experts are used together. Their data must lie in `files`, and is
    /// never read through those addresses. A prompt fetches ahead from the next higher `layer`.
    std::vector<PackedWeights> stream(int layer, std::span<const Weights> matrices, std::span<const FileMapping> files,
                                      const Context& context = {}) const;
    CacheStats stats() const;

  private:
    std::shared_ptr<stream::Cache> cache_;
};

/// What MOEQ_RAM_BUDGET says, if it is set.
MOEQ_API std::optional<int64_t> ram_budget_setting();
/// Whether weights of this size leave too little of the spare memory, so that the default is to stream.
MOEQ_API bool is_too_large_to_pack(int64_t bytes, int64_t spare);
/// For experts, out of the memory that is spare once all else is loaded.
MOEQ_API int64_t default_ram_budget(int64_t spare);

/// Bytes a second, from a moment of the reads that a cache makes.
MOEQ_API double measure_disk_rate(const std::filesystem::path& file);
/// The part of a generated token's experts that must be read, if the cache holds the part `held` of all experts and a
/// token uses the part `used`. It follows the routing of trained models; an even one would miss 1 - held.
MOEQ_API double expected_miss_rate(double held, double used);

}  // namespace moeq
