#pragma once

#include "checkpoint/hf_quantization.hpp"
#include "checkpoint/rotation.hpp"
#include "checkpoint/safetensors.hpp"

namespace moeq::hf {

/// What a config says of a layer. It may leave that to the family's defaults, and so to the tensors.
enum class LayerKind { unknown, dense, routed_by_token_id };

/// What config.json says about the MoE layers.
struct Config {
    explicit Config(const std::filesystem::path& folder, Scope scope = Scope::layers);

    Activation activation_of(int layer, bool shared) const;

    MappedFile file;
    std::string type;
    const Family* family = nullptr;
    std::vector<LayerKind> layers;
    /// These three are 0 for an unknown family, whose tensors must tell.
    int64_t hidden = 0;
    int64_t expert_width = 0;
    int64_t experts = 0;
    RouterConfig routing;
    Activation activation;
    /// For each layer, if they differ: of the routed experts, and of the shared one.
    std::vector<float> limits, shared_limits;
    bool has_shared_expert = false;
    bool is_latent = false;
    bool has_latent_norm = false;
    float norm_epsilon = 0;
    std::optional<float> mixer_jitter;
    Rotation rotation;
    Quantization quantization;
    /// Empty unless the config names its safetensors file or index.
    std::string weights_file;
};

}  // namespace moeq::hf
