#pragma once

#include <cstddef>
#include <span>

namespace moeq::plugin {

/// Whether the bytes lie in a shared mapping of a file, so that their pages can be dropped and nothing is lost.
bool is_file_backed(std::span<const std::byte> bytes);

/// Drops the whole pages among the bytes from this process.
void release_pages(std::span<const std::byte> bytes);

}  // namespace moeq::plugin
