#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "moeq/expert_cache.hpp"

namespace moeq::plugin {

/// If the bytes lie in a shared mapping of a file, so that their pages can be dropped and nothing is lost.
std::optional<FileMapping> find_mapping(std::span<const std::byte> bytes);

/// Drops the whole pages among the bytes from this process.
void release_pages(std::span<const std::byte> bytes);

}  // namespace moeq::plugin
