#include "backend.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "attention.hpp"
#include "claims.hpp"
#include "delta_net.hpp"
#include "hadamard.hpp"
#include "host/layout.hpp"
#include "latent_attention.hpp"
#include "messages.hpp"
#include "operators.hpp"
#include "packed_buffer.hpp"
#include "placement.hpp"
#include "settings.hpp"
#include "streaming.hpp"
#include "tensors.hpp"
#include "trials.hpp"

namespace moeq::plugin {
namespace {

/// When a graph first runs, and again if other weights have been packed since.
void announce() {
    static std::atomic<uint64_t> announced = -1;
    const PackedTotals& totals = packed_totals();
    const uint64_t changes = totals.changes;
    if (announced.exchange(changes) == changes) return;
    std::string taken = "it packed no experts, and reads any in host memory in place, for batches that no GPU takes";
    if (totals.expert_tensors + totals.dense_tensors + totals.streamed_tensors != 0) {
        taken = fmt::format("it packed {} tensors of experts and {} dense ones, {} MiB", totals.expert_tensors.load(),
                            totals.dense_tensors.load(), totals.bytes >> 20);
    }
    if (const int streamed = totals.streamed_tensors; streamed != 0)
        taken += fmt::format(", and streams {} of experts", streamed);
    if (const int widened = totals.widened_tensors; widened != 0)
        taken += fmt::format(", with {} widened for speed (MOEQ_WIDEN=0 keeps them small)", widened);
    const Context& context = packing_context();
    const std::string cut = context.partitions() > 1 ? fmt::format(", {} partitions", context.partitions()) : "";
    say(fmt::format("active ({}, {}{}): {}", version(), context.isa(), cut, taken));
}

class Backend : public HostObject<ggml::Backend> {
  public:
    static Backend& of(ggml::Backend* backend) { return *reinterpret_cast<Backend*>(backend); }

    Threads& threads() { return threads_; }

    int compute(const Graph& graph) {
        // A model or an adapter may have gone.
        const uint64_t changes = packed_totals().changes;
        if (std::exchange(changes_seen_, changes) != changes) forget_weights();
        // From the end, so that the whole sum of a layer's slots is found before a part of it.
        layers_.clear();
        for (int last = graph.n_nodes - 1; last >= 0; --last) {
            if (const auto layer = find_layer(graph, last)) last = layers_.emplace_back(*layer).first;
        }
        for (int index = 0; index < graph.n_nodes; ++index) {
            if (!layers_.empty() && layers_.back().first == index) {
                compute_layer(layers_.back());
                index = layers_.back().last;
                layers_.pop_back();
            } else if (const int status = compute_from(graph, index); status != ggml::kSucceeded) {
                return status;
            }
        }
        return ggml::kSucceeded;
    }

    void report() const {
        if (!Settings::get().verbose || fused_ + indexed_ + dense_ + attentions_ + delta_nets_ + others_ == 0) return;
        say(
            fmt::format("ran {} fused layers, {} unfused products of experts, {} dense products, {} attentions, "
                        "{} delta nets and {} other nodes",
                        fused_, indexed_, dense_, attentions_, delta_nets_, others_));
        report_streaming();
        if (threads_.are_borrowed()) say("worked on the threads of ggml's pool, and not through OpenMP");
        if (expansions_ != 0) say(fmt::format("made keys and values from the latents in {} attentions", expansions_));
    }

  private:
    void forget_weights() {
        operators_.forget_weights();
        latent_.forget_weights();
    }

    void compute_layer(const LayerNodes& layer) {
        if (!has_work(*layer.output)) return;
        announce_streaming(*layer.up.product, layer.slots);
        operators_.run(layer);
        ++fused_;
    }

    static bool is_product(const Tensor& node) {
        return (op_of(node) == Op::mul_mat || op_of(node) == Op::mul_mat_id) && hint_of(node) != kHadamardHint;
    }

    /// Computes a node, and any after it that the same call can. `index` moves to the last of them.
    int compute_from(const Graph& graph, int& index) {
        Tensor& node = *graph.nodes[index];
        if (!has_work(node)) return ggml::kSucceeded;
        if (is_product(node)) {
            latent_.keep_queries(node);
            multiply_from(graph, index);
        } else if (can_attend(node)) {
            if (latent_.attend(graph, index, threads_.context())) {
                ++expansions_;
            } else {
                attend(node, threads_.context());
            }
            ++attentions_;
        } else if (can_run_delta_net(node)) {
            index = find_copy_of_states(graph, index);
            run_delta_net(node, *graph.nodes[index], threads_.context());
            ++delta_nets_;
        } else if (can_convolve(node)) {
            convolve(node, threads_.context());
        } else if (gathers_states(node)) {
            gather_states(node, threads_);
        } else if (can_rotate(node)) {
            rotate(node, threads_);
        } else {
            return hand_over_from(graph, index);
        }
        return ggml::kSucceeded;
    }

    int hand_over_from(const Graph& graph, int& index) {
        const int first = index, limit = layers_.empty() ? graph.n_nodes : layers_.back().first;
        const auto is_the_hosts = [](const Tensor& node) { return !is_product(node) && !is_attention(node); };
        while (index + 1 < limit && is_the_hosts(*graph.nodes[index + 1])) ++index;
        others_ +=
            std::count_if(graph.nodes + first, graph.nodes + index + 1, [](auto* node) { return has_work(*node); });
        return threads_.host().compute({graph.nodes + first, graph.nodes + index + 1});
    }

    void multiply_from(const Graph& graph, int& index) {
        group_.assign({graph.nodes[index]});
        if (op_of(*group_[0]) == Op::mul_mat_id) announce_streaming(*group_[0]);
        for (int next = index + 1; next < graph.n_nodes; ++next) {
            const Tensor& node = *graph.nodes[next];
            if (!has_work(node)) continue;
            if (!is_product(node) || !Operators::can_join(group_, node)) break;
            group_.push_back(&node);
            index = next;
        }
        group_.size() == 1 ? operators_.multiply(*group_[0]) : operators_.multiply(group_);
        (op_of(*group_[0]) == Op::mul_mat ? dense_ : indexed_) += std::ssize(group_);
    }

    Threads threads_;
    Operators operators_{threads_};
    LatentAttention latent_;
    uint64_t changes_seen_ = 0;
    std::vector<LayerNodes> layers_;
    std::vector<const Tensor*> group_;
    int64_t fused_ = 0, indexed_ = 0, dense_ = 0, attentions_ = 0, expansions_ = 0, delta_nets_ = 0, others_ = 0;
};

}  // namespace

ggml::Backend* new_backend(ggml::Device* device) {
    static uint8_t id[16] = {'m',  'o',  'e',  'q',  0x5d, 0x1c, 0x47, 0xa2,
                             0x93, 0x0b, 0xe6, 0x28, 0x71, 0xc4, 0x3f, 0x8e};
    follow_host(HostStep::made_backend);
    auto* made = new Backend;
    made->set(Member::backend_id, id);
    made->set(Member::backend_device, device);
    made->set_function(Member::backend_name, [](ggml::Backend* backend) {
        return ggml::backend_dev_name(ggml::backend_get_device(backend));
    });
    made->set_function(Member::backend_free, [](ggml::Backend* backend) {
        Backend::of(backend).report();
        delete &Backend::of(backend);
    });
    made->set_function(Member::backend_synchronize, [](ggml::Backend*) { follow_host(HostStep::synchronized); });
    made->set_function(Member::backend_compute, [](ggml::Backend* backend, Graph* graph) {
        try {
            report_work();
            return Backend::of(backend).compute(*graph);
        } catch (const std::exception& error) {
            say(error.what());
            return ggml::kFailed;
        }
    });
    // All work is done when its call returns, so there is nothing to wait for.
    made->set_function(Member::backend_record, [](ggml::Backend*, ggml::Event*) {});
    made->set_function(Member::backend_wait, [](ggml::Backend*, ggml::Event*) {});
    return made->handle();
}

void set_threads(ggml::Backend* backend, int threads) {
    if (!agrees_on_experts()) return;
    if (!has_claimed_work()) report_no_work();
    announce();
    Backend::of(backend).threads().set_count(threads);
    Backend::of(backend).threads().host().join_host(threads);
}

void compute_alone(const Graph& graph) {
    Backend backend;
    backend.threads().set_count(1);
    backend.compute(graph);
}

}  // namespace moeq::plugin
