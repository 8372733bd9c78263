#pragma once

// Which weights and nodes the plug-in asks ggml for.

#include "host/nodes.hpp"

namespace moeq::plugin {

/// Whether moeq's operators can compute this MUL_MAT or MUL_MAT_ID, wherever its tensors are.
bool can_multiply(const Tensor& node);

/// For a model's loader, which asks about each weight with a node of 512 tokens that uses it.
bool wants_to_pack(const Tensor& probe);

/// For the scheduler: the products whose weights are packed or can be read in place, and the nodes between and after
/// them that belong to the same MoE layer. That puts a layer in one split, where it can be fused.
bool claims(const Tensor& node);

/// Whether it has ever claimed a product or a step of attention.
bool has_claimed_work();
/// Whether it has asked a loader for routed experts.
bool has_claimed_experts();

/// For a node that is not claimed: tells the user, once, if that costs speed that a setting would win back.
void advise_on(const Tensor& node);

/// Whether the node is a step of attention, of either kind, that moeq can run.
bool is_attention(const Tensor& node);

/// llama.cpp turns flash attention off if a probe finds it on another device than its layer's. It makes its back ends
/// and a scheduler, probes with graphs that it only splits, and synchronizes before any other. Between those last two
/// steps, attention is left to the CPU back end.
enum class HostStep { made_backend, made_scheduler, synchronized };
void follow_host(HostStep step);

}  // namespace moeq::plugin
