#pragma once

// What the tensors of a MoE block are called in safetensors.

namespace moeq {

/// An expert's three modules.
struct MatrixNames {
    const char* gate;
    const char* up;
    const char* down;
};
/// They mean the same in every family, so the tensors choose among them.
inline constexpr MatrixNames kMatrixNames[] = {
    {"gate_proj", "up_proj", "down_proj"}, {"w1", "w3", "w2"}, {"fc3", "fc1", "fc2"}};

/// What stands before those where a tensor holds all the experts: in MLX, and for Step, nothing.
inline constexpr const char* kStacks[] = {"switch_mlp.", "experts.switch_mlp.", "experts.switch_glu.", "experts.", ""};

/// Tensors that hold gate and up together, or up alone where there is no gate.
struct FusedNames {
    const char* gate_up;
    const char* down;
};
inline constexpr FusedNames kFusedNames[] = {{"experts.gate_up_proj", "experts.down_proj"},
                                             {"experts.up_proj", "experts.down_proj"},
                                             {"input_linear.weight", "output_linear.weight"},
                                             {"gate_up_proj.weight", "down_proj.weight"}};

/// After `layers.N.` and `block`.
struct TensorNames {
    const char* block;
    const char* router = "gate";
    const char* selection_bias = "gate.e_score_correction_bias";
    /// After `layers.N.` alone.
    const char* shared = nullptr;
    /// The family's next set of names: those of MLX, or that transformers saves with `save_original_format=False`.
    const TensorNames* other = nullptr;
};

inline constexpr TensorNames kPlainNames = {.block = "mlp."};
inline constexpr TensorNames kQwenNames = {.block = "mlp.", .shared = "mlp.shared_expert."};
inline constexpr TensorNames kDeepSeekNames = {.block = "mlp.", .shared = "mlp.shared_experts."};
inline constexpr TensorNames kDeepSeekOwnNames = {
    .block = "ffn.", .selection_bias = "gate.bias", .shared = "ffn.shared_experts.", .other = &kDeepSeekNames};
inline constexpr TensorNames kDeepSeekV3Names = {
    .block = "mlp.", .shared = "mlp.shared_experts.", .other = &kDeepSeekOwnNames};
inline constexpr TensorNames kNemotronNames = {.block = "mixer.", .shared = "mixer.shared_experts."};
inline constexpr TensorNames kGptOssNames = {.block = "mlp.", .router = "router"};
inline constexpr TensorNames kGemmaNames = {.block = "", .router = "router.proj"};
inline constexpr TensorNames kLfmNames = {.block = "feed_forward.", .selection_bias = "expert_bias"};
inline constexpr TensorNames kLlama4Names = {
    .block = "feed_forward.", .router = "router", .shared = "feed_forward.shared_expert."};
inline constexpr TensorNames kMixtralInMemory = {
    .block = "mlp.", .selection_bias = "e_score_correction_bias", .shared = "mlp.shared_experts."};
inline constexpr TensorNames kMixtralNames = {
    .block = "block_sparse_moe.", .selection_bias = "e_score_correction_bias", .other = &kMixtralInMemory};
inline constexpr TensorNames kPhiNames = {.block = "block_sparse_moe.", .other = &kGptOssNames};
inline constexpr TensorNames kKimiInMlx = {.block = "mlp.",
                                           .selection_bias = "e_score_correction_bias",
                                           .shared = "mlp.shared_experts.",
                                           .other = &kDeepSeekNames};
inline constexpr TensorNames kKimiNames = {
    .block = "block_sparse_moe.", .shared = "block_sparse_moe.shared_experts.", .other = &kKimiInMlx};
inline constexpr TensorNames kMiniMaxM3Names = {.block = "block_sparse_moe.",
                                                .selection_bias = "e_score_correction_bias",
                                                .shared = "block_sparse_moe.shared_experts.",
                                                .other = &kDeepSeekNames};
inline constexpr TensorNames kStepInMlx = {.block = "mlp.",
                                           .router = "gate.gate",
                                           .selection_bias = "gate.router_bias",
                                           .shared = "mlp.share_expert.",
                                           .other = &kDeepSeekNames};
inline constexpr TensorNames kStepNames = {
    .block = "moe.", .selection_bias = "router_bias", .shared = "share_expert.", .other = &kStepInMlx};
inline constexpr TensorNames kErnieInMemory = {
    .block = "mlp.", .selection_bias = "gate.moe_statics.e_score_correction_bias", .shared = "mlp.shared_experts."};
inline constexpr TensorNames kErnieNames = {.block = "mlp.",
                                            .selection_bias = "moe_statics.e_score_correction_bias",
                                            .shared = "mlp.shared_experts.",
                                            .other = &kErnieInMemory};
inline constexpr TensorNames kHunyuanNames = {.block = "mlp.", .router = "gate.wg", .shared = "mlp.shared_mlp."};
inline constexpr TensorNames kHunyuanV3Names = {.block = "mlp.",
                                                .router = "router.gate",
                                                .selection_bias = "expert_bias",
                                                .shared = "mlp.shared_mlp.",
                                                .other = &kMixtralInMemory};
inline constexpr TensorNames kLagunaInMlx = {.block = "mlp.", .router = "gate.proj", .shared = "mlp.shared_expert."};
/// poolside's own releases for MLX.
inline constexpr TensorNames kLagunaForMlx = {.block = "mlp.", .shared = "mlp.shared_expert.", .other = &kLagunaInMlx};
inline constexpr TensorNames kLagunaInMemory = {
    .block = "mlp.", .shared = "mlp.shared_experts.", .other = &kLagunaForMlx};
inline constexpr TensorNames kLagunaNames = {.block = "mlp.",
                                             .selection_bias = "experts.e_score_correction_bias",
                                             .shared = "mlp.shared_expert.",
                                             .other = &kLagunaInMemory};
inline constexpr TensorNames kGraniteInMemory = {
    .block = "block_sparse_moe.", .router = "router", .shared = "shared_mlp."};
inline constexpr TensorNames kGraniteNames = {
    .block = "block_sparse_moe.", .router = "router.layer", .shared = "shared_mlp.", .other = &kGraniteInMemory};

}  // namespace moeq
