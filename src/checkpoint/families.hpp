#pragma once

// What a model family's files leave unsaid. Routing cannot be told from tensors, so it is never guessed.

#include "checkpoint/tensor_names.hpp"
#include "moeq/router.hpp"

namespace moeq {

/// Whether the chosen scores are divided by their sum. A file's key is `norm_topk_prob` or `expert_weights_norm`.
enum class Norm { always, never, if_set, unless_cleared };

/// Bits for what only some families do.
enum Trait : unsigned {
    kScaled = 1,             ///< config.json must give routed_scaling_factor.
    kGrouped = 2,            ///< config.json must give n_group and topk_group; groups rank by their two best.
    kGroupedByMethod = 4,    ///< Likewise if its topk_method asks for it, and groups rank by their best.
    kSelectionBias = 8,      ///< Every layer that picks experts by score has one.
    kWeightBefore = 16,      ///< The routing weight scales the expert's input.
    kClampsGate = 32,        ///< The limit applies before the activation, not after.
    kOpenAiSwiglu = 64,      ///< gpt-oss's activation.
    kSquaredReluOnly = 128,  ///< No gate.
    kShared = 256,           ///< Every layer has a shared expert, whatever the keys say.
    kGatedShared = 512,      ///< A gate scales the shared expert's output.
    kBiased = 1 << 10,       ///< The router and the experts have biases, and fused gate and up take turns by row.
    kMayScale = 1 << 11,     ///< config.json may give the routing's scale.
    kSparseMixer = 1 << 12,
    kSitu = 1 << 13,  ///< Kimi K3's activation, in a GGUF file.
    /// Gemma 4's: the experts are a branch of their own beside a dense block, with a norm, GELU and a scale for each.
    kBranch = 1 << 14,
};

struct Family {
    const char* name;
    Scoring scoring;
    Norm norm;
    unsigned traits = 0;
    const TensorNames* names = nullptr;

    bool has(Trait trait) const { return (traits & trait) != 0; }
};

inline constexpr unsigned kLikeDeepSeekV3 = kScaled | kGrouped | kSelectionBias;
inline constexpr unsigned kLikeDeepSeekV4 = kScaled | kSelectionBias | kClampsGate;

/// Stands for one that is in neither list, when only the experts are read.
inline constexpr Family kUnknownFamily = {"", Scoring::softmax, Norm::never, 0, &kPlainNames};

/// By the `model_type` of config.json, or of its `text_config`, without a final "_text".
inline constexpr Family kHuggingFaceFamilies[] = {
    {"mixtral", Scoring::softmax, Norm::always, 0, &kMixtralNames},
    {"qwen2_moe", Scoring::softmax, Norm::if_set, kGatedShared, &kQwenNames},
    {"qwen3_moe", Scoring::softmax, Norm::if_set, 0, &kPlainNames},
    {"qwen3_next", Scoring::softmax, Norm::unless_cleared, kGatedShared, &kQwenNames},
    {"qwen3_5_moe", Scoring::softmax, Norm::always, kGatedShared, &kQwenNames},
    {"qwen3_vl_moe", Scoring::softmax, Norm::always, 0, &kPlainNames},
    {"qwen3_omni_moe", Scoring::softmax, Norm::unless_cleared, 0, &kPlainNames},  // the thinker
    {"qwen4_exp", Scoring::softmax, Norm::unless_cleared, kGatedShared, &kQwenNames},
    {"qwen4_moe", Scoring::softmax, Norm::unless_cleared, kGatedShared, &kQwenNames},
    {"deepseek_v2", Scoring::softmax, Norm::never, kScaled | kGroupedByMethod, &kDeepSeekNames},
    {"deepseek_v3", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekV3Names},
    {"deepseek_v32", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekV3Names},
    {"deepseek_v4", Scoring::sqrt_softplus, Norm::always, kLikeDeepSeekV4, &kDeepSeekOwnNames},
    {"deepseek_v41", Scoring::sqrt_softplus, Norm::unless_cleared, kLikeDeepSeekV4, &kDeepSeekOwnNames},
    {"deepseek_ref", Scoring::sqrt_softplus, Norm::always, kLikeDeepSeekV4, &kDeepSeekOwnNames},
    {"kimi_k2", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekNames},
    {"kimi_linear", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kKimiNames},  // also K3
    {"glm4_moe", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekNames},
    {"glm4_moe_lite", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekNames},
    {"glm4v_moe", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekNames},
    {"glm_moe_dsa", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3, &kDeepSeekNames},
    {"glm5_next", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3 | kClampsGate, &kDeepSeekNames},
    {"gemma4", Scoring::softmax, Norm::always, kBranch, &kGemmaNames},
    {"gpt_oss", Scoring::softmax, Norm::always, kOpenAiSwiglu | kBiased, &kGptOssNames},
    {"granitemoehybrid", Scoring::softmax, Norm::always, 0, &kGraniteNames},
    {"granitemoe", Scoring::softmax, Norm::always, 0, &kGraniteNames},
    {"granitemoeshared", Scoring::softmax, Norm::always, 0, &kGraniteNames},
    {"olmoe", Scoring::softmax, Norm::if_set, 0, &kPlainNames},
    {"llama4", Scoring::sigmoid, Norm::never, kWeightBefore | kShared, &kLlama4Names},
    {"minimax_m2", Scoring::sigmoid, Norm::always, kSelectionBias, &kMixtralNames},
    {"minimax_m3", Scoring::sigmoid, Norm::always, kScaled | kSelectionBias | kOpenAiSwiglu, &kMiniMaxM3Names},
    {"minimax_m3_vl", Scoring::sigmoid, Norm::always, kScaled | kSelectionBias | kOpenAiSwiglu, &kMiniMaxM3Names},
    {"mistral4", Scoring::softmax, Norm::unless_cleared, kScaled | kGrouped, &kDeepSeekNames},
    {"mimo_v2_flash", Scoring::sigmoid, Norm::unless_cleared, kMayScale | kGrouped | kSelectionBias, &kPlainNames},
    {"laguna", Scoring::sigmoid, Norm::always, kMayScale | kSelectionBias, &kLagunaNames},
    {"lfm2_moe", Scoring::sigmoid, Norm::unless_cleared, kMayScale | kSelectionBias, &kLfmNames},
    {"step3p5", Scoring::sigmoid, Norm::always, kMayScale | kSelectionBias | kShared, &kStepNames},
    {"step3p7", Scoring::sigmoid, Norm::always, kMayScale | kSelectionBias | kShared, &kStepNames},
    {"ernie4_5_moe", Scoring::softmax, Norm::always, kSelectionBias, &kErnieNames},
    {"hunyuan_v1_moe", Scoring::softmax, Norm::always, kShared, &kHunyuanNames},
    {"hy_v3", Scoring::sigmoid, Norm::always, kScaled | kSelectionBias, &kHunyuanV3Names},
    {"phimoe", Scoring::softmax, Norm::never, kSparseMixer, &kPhiNames},
    {"nemotron_h", Scoring::sigmoid, Norm::unless_cleared, kLikeDeepSeekV3 | kSquaredReluOnly, &kNemotronNames},
};

/// By `general.architecture`. Keys for the scoring, the scale, groups and clamps count wherever they appear.
inline constexpr Family kGgufFamilies[] = {
    {"llama", Scoring::softmax, Norm::always},  // Mixtral
    {"qwen2moe", Scoring::softmax, Norm::never, kGatedShared},
    {"qwen3moe", Scoring::softmax, Norm::always},
    {"qwen3next", Scoring::softmax, Norm::always, kGatedShared},
    {"qwen35moe", Scoring::softmax, Norm::always, kGatedShared},
    {"qwen3vlmoe", Scoring::softmax, Norm::always},
    {"qwen4exp", Scoring::softmax, Norm::always, kGatedShared},
    {"deepseek2", Scoring::softmax, Norm::if_set},  // also V3, Kimi K2 and GLM-4.7-Flash
    {"deepseek32", Scoring::sigmoid, Norm::if_set},
    {"deepseek4", Scoring::sqrt_softplus, Norm::if_set, kSelectionBias | kClampsGate},
    {"deepseek41", Scoring::sqrt_softplus, Norm::if_set, kSelectionBias | kClampsGate},
    {"kimi-linear", Scoring::sigmoid, Norm::always, kSelectionBias},
    {"kimi-k3", Scoring::sigmoid, Norm::if_set, kSelectionBias | kSitu},
    {"kimi-k31", Scoring::sigmoid, Norm::if_set, kSelectionBias | kSitu},
    {"glm4moe", Scoring::sigmoid, Norm::if_set, kSelectionBias},
    {"glm-dsa", Scoring::sigmoid, Norm::if_set, kSelectionBias},
    {"glm5-next", Scoring::sigmoid, Norm::if_set, kSelectionBias | kClampsGate},
    {"gemma4", Scoring::softmax, Norm::always, kBranch},
    {"gpt-oss", Scoring::softmax, Norm::always, kOpenAiSwiglu | kBiased},
    {"granitehybrid", Scoring::softmax, Norm::always},
    {"granitemoe", Scoring::softmax, Norm::always},
    {"olmoe", Scoring::softmax, Norm::never},
    {"llama4", Scoring::sigmoid, Norm::never, kWeightBefore | kShared},
    {"minimax-m2", Scoring::sigmoid, Norm::always, kSelectionBias},
    {"minimax-m3", Scoring::sigmoid, Norm::if_set, kSelectionBias | kOpenAiSwiglu},
    {"mistral4", Scoring::softmax, Norm::if_set},
    {"mimo2", Scoring::sigmoid, Norm::always, kSelectionBias},
    {"laguna", Scoring::sigmoid, Norm::if_set, kSelectionBias},
    {"lfm2moe", Scoring::sigmoid, Norm::always, kSelectionBias},
    {"step35", Scoring::sigmoid, Norm::if_set, kSelectionBias},
    {"ernie4_5-moe", Scoring::softmax, Norm::always, kSelectionBias},
    {"hunyuan-moe", Scoring::softmax, Norm::always, kShared},
    {"hy_v3", Scoring::sigmoid, Norm::if_set, kSelectionBias},
    {"phimoe", Scoring::softmax, Norm::never, kSparseMixer},
    {"nemotron_h_moe", Scoring::sigmoid, Norm::if_set, kSelectionBias | kSquaredReluOnly},
};

}  // namespace moeq
