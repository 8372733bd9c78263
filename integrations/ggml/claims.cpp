#include "claims.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <string_view>

#include "attention.hpp"
#include "delta_net.hpp"
#include "hadamard.hpp"
#include "host_flags.hpp"
#include "layer_pattern.hpp"
#include "messages.hpp"
#include "packed_buffer.hpp"
#include "settings.hpp"
#include "streaming.hpp"
#include "tensors.hpp"
#include "trials.hpp"

namespace moeq::plugin {
namespace {

/// Leaving ggml's CPU back end and returning takes some microseconds, which a smaller matrix does not win back.
constexpr int64_t kLeastDenseWeights = 1 << 18;

/// ggml sends large batches to a GPU, with the experts that they use, if the weights are in host memory in its own
/// layout and the node would otherwise go to its CPU back end.
bool a_gpu_wants(const Tensor& node) {
    for (size_t i = 0; HostFlags::get().offloads && i < ggml::backend_dev_count(); ++i) {
        auto* device = ggml::backend_dev_get(i);
        const auto type = ggml::backend_dev_type(device);
        if ((type == ggml::kGpuDevice || type == ggml::kIntegratedGpuDevice) &&
            ggml::backend_dev_offload_op(device, &node) && ggml::backend_dev_supports_op(device, &node)) {
            return true;
        }
    }
    return false;
}

bool reads_packed(const Tensor& node) {
    return std::ranges::any_of(node.src, [](const Tensor* source) { return source && is_packed(*source); });
}

bool claims_product(const Tensor& node) {
    if (!can_multiply(node)) return false;
    const Tensor& weights = *node.src[0];
    if (in_packed_buffer(weights)) return true;
    return op_of(node) == Op::mul_mat_id && weights.buffer != nullptr && ggml::backend_buffer_is_host(weights.buffer) &&
           ggml::backend_buffer_get_usage(weights.buffer) == ggml::kWeightsUsage && !a_gpu_wants(node);
}

thread_local HostStep last_step = HostStep::synchronized;
std::atomic<bool> has_claimed = false, wants_experts = false;

/// A cache in a GPU's memory stays with the GPU. Convolutions and rotations have none, and go there if it wants.
bool claims_attention(const Tensor& node) {
    const auto is_elsewhere = [](const Tensor* source) {
        if (source != nullptr && source->view_src != nullptr) source = source->view_src;
        // A buffer of no size is the loader's question of where weights should go.
        return source != nullptr && source->buffer != nullptr &&
               (!ggml::backend_buffer_is_host(source->buffer) || ggml::backend_buffer_get_size(source->buffer) == 0);
    };
    const Tensor* copied = op_of(node) == Op::cpy ? node.src[0]->view_src : nullptr;
    const Tensor& main = copied != nullptr && op_of(*copied) == Op::gated_delta_net ? *copied : node;
    return is_attention(main) && last_step != HostStep::made_scheduler && Settings::get().attention &&
           std::ranges::none_of(node.src, is_elsewhere) &&
           ((op_of(node) != Op::ssm_conv && op_of(node) != Op::mul_mat) || !a_gpu_wants(node)) && agrees_on(main);
}

/// Whether the node is a claimed product of experts, or follows from one by steps that a layer may have. The sum of
/// the slots is the last such step, so norms and residuals stay with the host.
bool is_in_layer(const Tensor& node) {
    const Tensor* step = &node;
    if (op_of(node) == Op::add || op_of(node) == Op::cont) {
        step = node.src[op_of(node) == Op::add ? 1 : 0];
        if (op_of(*step) != Op::view) return false;
    }
    constexpr Op kSteps[] = {Op::add_id,  Op::clamp, Op::div, Op::glu,   Op::log, Op::mul,
                             Op::pool_1d, Op::scale, Op::sqr, Op::unary, Op::view};
    while (std::ranges::count(kSteps, op_of(*step)) != 0) step = step->src[0];
    return op_of(*step) == Op::mul_mat_id && claims_product(*step);
}

}  // namespace

bool can_multiply(const Tensor& node) {
    if (!is(node, Op::mul_mat) && !is(node, Op::mul_mat_id)) return false;
    if (hint_of(node) != kNoHint && hint_of(node) != kHadamardHint) return false;
    const Tensor& weights = *node.src[0];
    const Tensor& x = *node.src[1];
    if (!is_usable_as_weights(weights) || dtype_of(x).value_or(DType::i32) == DType::i32 || is_packed(x) ||
        node.type != ggml::kF32 || !ggml::is_contiguous(&node)) {
        return false;
    }
    // A dense bank has a matrix for each head.
    if (op_of(node) == Op::mul_mat)
        return weights.ne[2] == 1 || (weights.ne[2] == x.ne[2] && !is_merged_gate_up(weights));
    return x.ne[1] == 1 || x.ne[1] == node.src[2]->ne[0];
}

bool is_attention(const Tensor& node) {
    return can_attend(node) || can_run_delta_net(node) || can_convolve(node) || gathers_states(node) ||
           can_rotate(node);
}

bool wants_to_pack(const Tensor& probe) {
    if (!can_multiply(probe)) return false;
    const Settings& settings = Settings::get();
    const Tensor& weights = *probe.src[0];
    const bool pays = op_of(probe) == Op::mul_mat_id ? weights.ne[2] > 1
                                                     : settings.dense && ggml::is_quantized(weights.type) &&
                                                           ggml::nelements(&weights) >= kLeastDenseWeights;
    const HostFlags& flags = HostFlags::get();
    const bool wants = (settings.ram_budget && is_routed(weights)) ||
                       settings.repack.value_or(flags.repack && (!flags.host_buffers || !a_gpu_wants(probe)));
    if (pays && wants && is_routed(weights)) wants_experts = true;
    return pays && wants;
}

bool claims(const Tensor& node) {
    if (!agrees_on_experts()) return false;
    // With no scheduler one device runs a whole graph, so it needs attention's inputs too.
    const bool is_input = is_view_or_leaf(node) || op_of(node) == Op::l2_norm;
    if (is_input && node.buffer == nullptr && last_step == HostStep::made_backend) return true;
    if (is_view_or_leaf(node)) return in_packed_buffer(node);
    const bool is_product = op_of(node) == Op::mul_mat || op_of(node) == Op::mul_mat_id;
    if (claims_attention(node) || (is_product && claims_product(node))) return has_claimed = true;
    if (is_product) return false;
    // Where these are not fused, ggml's CPU back end computes them.
    return (is_in_layer(node) || expert_scales_read_by(node) != nullptr) && !reads_packed(node) &&
           ggml::backend_dev_supports_op(ggml::cpu_device(), &node);
}

bool has_claimed_experts() { return wants_experts; }

bool has_claimed_work() { return has_claimed; }

void follow_host(HostStep step) {
    const bool is_next = static_cast<int>(step) == static_cast<int>(last_step) + 1;
    if (is_next || step == HostStep::made_backend) last_step = step;
}

void advise_on(const Tensor& node) {
    static std::once_flag of_unpacking, of_repacked_experts;
    if (reads_packed(node)) {
        std::call_once(of_unpacking, say,
                       std::string("packed weights are unpacked for every ") + ggml::op_name(node.op) +
                           " of this model, which is slow. Try MOEQ_DENSE=0");
    } else if (op_of(node) == Op::mul_mat_id && node.src[0]->buffer != nullptr &&
               ggml::backend_buffer_name(node.src[0]->buffer) == std::string_view("CPU_REPACK")) {
        std::call_once(of_repacked_experts, say,
                       "llama.cpp repacked experts itself, and runs those. Set MOEQ_REPACK=1, or pass --no-repack");
    }
}

}  // namespace moeq::plugin
