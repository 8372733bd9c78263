#pragma once

#include <vector>

#include "checkpoint/mapped_file.hpp"

namespace moeq::hf {

/// The shards that a folder's index names, or else all its safetensors files.
std::vector<MappedFile> open_shards(const std::filesystem::path& folder);

}  // namespace moeq::hf
