#pragma once

#include <list>

#include "cuda/budget.hpp"
#include "cuda/link.hpp"

namespace moeq::cuda {

/// What the hybrid layers of a context share.
struct Hybrid {
    Gpu& gpu;
    Budget budget;
    /// 0 to measure it.
    int64_t stream_tokens;
    StreamScratch on_gpu;
    StreamScratch pinned{runtime::allocate_pinned};

    /// Held for all that follows.
    std::mutex using_link;
    Link link;
    runtime::Event landed = runtime::make_event();
    runtime::Event consumed[2] = {runtime::make_event(), runtime::make_event()};
    /// By a layer's kernels and shape.
    std::map<std::string, int64_t> measured_stream_tokens;

    Hybrid(Gpu& gpu, const Workers& host, const ContextOptions& options)
        : gpu(gpu), budget(gpu, host, options.vram_budget.value_or(0)), stream_tokens(options.stream_tokens) {}
};

/// A layer whose experts run in three ways at once. Those in the budget run on the GPU, which then fetches those others
/// that have many tokens. The CPU computes the rest. A call waits for its ids, but not for its result. In a graph
/// nothing is streamed, and the CPU's part is a node beside the GPU's.
class HybridExperts final : public gpu::Experts {
  public:
    HybridExperts(Hybrid& shared, const gpu::ExpertsSource& source);
    HybridExperts(const HybridExperts&) = delete;
    ~HybridExperts() override;

    void run(const ConstMatrix& base, const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights,
             const Matrix& y, const CallOptions& call) const override;
    std::string explain(int64_t tokens) const override;

  private:
    struct Chunk;

    void pin_weights() const;
    int64_t measure_stream_tokens() const;
    void run_chunk(Chunk& chunk, StageTimer& timer) const;
    void mirror(const Chunk& chunk, bool with_x) const;
    void run_others(Chunk& chunk, bool has_x, StageTimer& timer) const;
    void record_others(const Chunk& chunk, const runtime::Event& mirrored) const;
    void divide(Chunk& chunk) const;
    void stream_experts(Chunk& chunk, StageTimer& timer) const;
    void send_experts(std::span<const int32_t> experts, uint8_t* to) const;

    Hybrid& shared_;
    std::shared_ptr<Tenant> tenant_;
    ExpertLayer layer_;
    decltype(gpu::ExpertsSource::on_cpu) on_cpu_;
    int64_t sent_bytes_ = 0;
    /// The experts that are streamed together.
    int64_t batch_ = 0;
    int64_t stream_tokens_ = 0;
    mutable std::atomic<bool> pinning_failed_ = false;
    /// What the CPU's nodes of graphs work from.
    mutable std::list<Chunk> recorded_;
    mutable std::mutex recording_;
    /// Freeing it waits for the GPU, and so for those nodes, before anything that they use goes.
    mutable runtime::Memory freed_first_;
};

}  // namespace moeq::cuda
