#include "checkpoint/ledger.hpp"

#include <span>

#include "checkpoint/rotation.hpp"
#include "support/names.hpp"

namespace moeq {
namespace {

// In these lists, a * at either end stands for any text.
// clang-format off
constexpr std::string_view kHarmlessTensors[] = {
    // For rounding activations, which moeq scales as they come
    "*.input_scale", "*.input_global_scale", "*.input_zero_point", "*.activation_scale", "*_proj_activation_scale",
    "*.input_scale_2",
    "*.input_scale_ub", "*_quantizer._amax",
    // For rounding the KV cache and attention's inputs
    "*.k_scale", "*.v_scale", "*.q_scale", "*.kv_scale", "*.prob_scale", "*.prob_output_scale", "*.k_zero_point",
    "*.v_zero_point", "*.q_zero_point", "*.k_global_scale", "*.v_global_scale", "*.q_global_scale", "*.k_proj.k_bias",
    "*.v_proj.v_bias", "*.k_proj.output_scale", "*.v_proj.output_scale", "*.q_proj.output_scale",
    // For routing an image's tokens
    "*.gate.bias_vl", "*.exp_probs_b_vl.bias",
    // Follows from the config
    "*.rotary_emb.inv_freq",
};

// AutoGPTQ gives every matrix a bias, and early compressed-tensors gave every one zero points.
constexpr std::string_view kHarmlessIfZero[] = {"*.bias", "*.weight_zero_point"};

constexpr std::string_view kBesideMatrix[] = {"*.bias", "*_bias", "*.tid2eid"};

constexpr std::string_view kHarmlessQuantizationKeys[] = {
    // Which modules are quantized, and to what: their tensors show it
    "targets", "ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert", "modules_to_convert",
    "modules_in_block_to_quantize", "block_name_to_quantize", "to_quant_block_names", "quant_block_list", "lm_head",
    "quant_algo", "moe_quant_algo", "quantization_status", "fmt", "scale_fmt", "scale_format", "scale_type",
    "scale_dtype", "zp_dtype", "zero_point_type", "expert_dtype", "store_dtype", "data_type", "dtype", "qscheme",
    "ch_axis", "weight_per_tensor", "has_zero_point", "is_checkpoint_fp8_serialized",
    // Activations and the KV cache
    "activation", "activation_scheme", "activation_scale_ub", "act_bits", "act_data_type", "act_dynamic",
    "act_group_size", "act_sym", "act_per_tensor", "input_activations", "output_activations",
    "attention_input_activations", "input_tensors", "output_tensors", "softmax_quant_spec", "kv_cache_*", "min_kv_scale",
    "static_kv_*", "static_attention_*",
    // How the codes were searched for
    "observer*", "round_method", "scale_calculation_mode", "damp_*", "true_sequential", "act_group_aware", "mse",
    "dataset", "tokenizer", "pad_token_id", "batch_size", "nsamples", "seqlen", "model_seqlen", "iters", "lr",
    "minmax_lr", "amp", "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
    "gradient_accumulate_steps", "low_gpu_mem_usage", "cache_block_outputs", "module_name_preceding_first_block",
    "weight_merge_groups", "hessian", "gptaq", "foem", "fallback", "hyb_act", "v2", "v2_alpha", "v2_memory_device",
    "mock_quantization", "enable_full_range", "train_bs", "n_samples", "supported_types", "enable_torch_compile",
    // Who wrote the files, and how other programs should run them
    "producer", "provider", "meta", "autoround_version", "model_name_or_path", "model_file_base_name",
    "global_compression_ratio", "quant_mode", "pack_impl", "backend", "use_exllama", "disable_exllama", "exllama_config",
    "use_cuda_fp16", "max_input_length", "max_input_numel", "enable_buffer_reuse", "do_fuse", "fuse_max_seq_len",
    "modules_to_fuse", "run_compressed", "dequantize", "use_optimized_inference", "target_device",
};

constexpr std::string_view kOfRotation[] = {"*hadamard*", "*rotat*", "*quarot*", "*spinquant*", "prism.*"};
constexpr std::string_view kOfQuantization[] = {"*quantiz*", "*quant_*", "*quant.*", "*quant"};
// llama.cpp's general and tokenizer keys have these words for other things.
constexpr std::string_view kOfQuantizationInAFork[] = {
    "*scale*", "*zero*", "*codebook*", "*pack*", "*layout*", "*permut*", "*smooth*", "*transform", "*transform.*",
    "*transform_*", "*bits*",
};
constexpr std::string_view kHarmlessGgufKeys[] = {
    // Who quantized the file, when and with what
    "quantize.imatrix.*", "general.tensor_extra.*", "general.quantizer", "general.quantization",
    "general.quantization_type", "general.quantization_method", "*version", "*_by", "*.by", "*_at", "*_on", "*date", "*url",
    // llama.cpp's scales of other things than weights
    "*.rope.*", "*.attention.*", "*.logit_scale", "*.embedding_scale", "*.residual_scale", "*.expert_weights_scale",
    "*.expert_group_scale", "*.rescale_every_n_layers",
    // The order of attention's heads
    "*.tensor_data_layout",
};
constexpr std::string_view kDataFiles[] = {"*.json", "*.safetensors", "*.bin", "*.pt", "*.npz"};
// clang-format on

bool matches(std::string_view name, std::span<const std::string_view> patterns) {
    return std::ranges::any_of(patterns, [&](std::string_view pattern) {
        const bool any_start = pattern.starts_with('*'), any_end = pattern.ends_with('*');
        pattern.remove_prefix(any_start ? 1 : 0);
        pattern.remove_suffix(any_end ? 1 : 0);
        if (any_start) return any_end ? name.find(pattern) != name.npos : name.ends_with(pattern);
        return any_end ? name.starts_with(pattern) : name == pattern;
    });
}

constexpr const char* kRotated = "tells of rotated weights, in a way that moeq does not know";

}  // namespace

bool is_harmless_tensor(std::string_view name) { return matches(name, kHarmlessTensors); }

bool is_harmless_if_zero(std::string_view name) { return matches(name, kHarmlessIfZero); }

bool stands_beside_matrix(std::string_view name) { return matches(name, kBesideMatrix); }

bool is_harmless_quantization_key(std::string_view key) { return matches(key, kHarmlessQuantizationKeys); }

void check_other_config_key(const MappedFile& file, std::string_view key) {
    const std::string name = lower_case(key);
    if (name == "_pre_quantization_dtype") return;  // transformers' note of the original's type
    if (matches(name, kOfRotation) || matches(name, kOfQuantization)) refuse_key(file, key);
}

void check_gguf_key(const MappedFile& file, std::string_view key) {
    const std::string name = lower_case(key);
    const std::string_view group = key.substr(0, key.find('.'));
    const bool of_the_model = group != "general" && group != "tokenizer";
    const bool suspect = matches(name, kOfQuantization) || (of_the_model && matches(name, kOfQuantizationInAFork));
    if (Rotation::reads_key(key)) return;
    if (matches(name, kOfRotation) || (suspect && !matches(name, kHarmlessGgufKeys))) refuse_key(file, key);
}

void check_file_name(const std::filesystem::path& path) {
    const std::string name = lower_case(path.filename().native());
    if (!name.starts_with('.') && path.filename() != Rotation::kManifest && matches(name, kOfRotation) &&
        matches(name, kDataFiles))
        fail(Status::unsupported, printable(path.native()), ": ", kRotated);
}

void refuse_tensor(const MappedFile& file, std::string_view name, const char* module) {
    file.refuse("tensor ", quote(name), " is part of the ", module, ", and moeq cannot use it");
}

void refuse_key(const MappedFile& file, std::string_view key) {
    const bool rotated = matches(lower_case(key), kOfRotation) || key.ends_with("transform_config");
    file.refuse("key ", quote(key), " ",
                rotated ? kRotated : "may change what the weights mean, and moeq does not know it");
}

}  // namespace moeq
