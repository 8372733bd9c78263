#pragma once

#include "checkpoint/source.hpp"

namespace moeq::hf {

/// The MoE layers of a Hugging Face folder: config.json and safetensors.
std::unique_ptr<LayerSource> open_folder(const std::filesystem::path& folder, Scope scope);

}  // namespace moeq::hf
