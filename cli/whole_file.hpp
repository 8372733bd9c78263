#pragma once

#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <span>

namespace moeq::cli {

/// The file appears whole or not at all, even if a signal ends the program.
void write_whole_file(const std::filesystem::path& path, std::initializer_list<std::span<const std::byte>> parts);

}  // namespace moeq::cli
