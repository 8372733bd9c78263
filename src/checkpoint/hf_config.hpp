#pragma once

#include "checkpoint/safetensors.hpp"
#include "checkpoint/source.hpp"

namespace moeq::hf {

/// What a quantized checkpoint's tensors do not show.
struct Quantization {
    std::string method;  ///< quant_method, in lower case.
    BlockShape fp8_block = {128, 128};
    int64_t group_size = 0;  ///< 0 if it is not given.
    /// GPTQ's first format stores each zero point less one.
    bool zeros_less_one = true;
    /// Set if the packing of integers is one that moeq does not read.
    std::string objection;
};

/// What config.json says about the MoE layers.
struct Config {
    explicit Config(const std::filesystem::path& folder);

    MappedFile file;
    const Family* family = nullptr;
    int64_t layers = 0;
    int64_t hidden = 0;
    int64_t experts = 0;
    RouterConfig routing;
    Activation activation;
    bool has_shared_expert = false;
    Quantization quantization;
};

}  // namespace moeq::hf
