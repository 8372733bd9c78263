#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <shared_mutex>

#include "cuda/experts.hpp"

namespace moeq::cuda {

/// One layer's experts: all on the host, and some on the GPU as well. A place there holds an expert's matrices.
struct Tenant {
    std::vector<std::shared_ptr<const Bank>> banks;  ///< By Role.
    /// Of the banks, if they are streamed. Freeing the GPU's memory below waits for the copies, before these go.
    std::vector<std::shared_ptr<void>> pins;
    std::deque<BankLayout> layouts;
    std::vector<Part> parts;
    int64_t place_bytes = 0;
    std::vector<std::atomic<int64_t>> counts;
    /// For each expert, or -1.
    std::vector<int32_t> places;
    int64_t resident = 0;
    runtime::Memory memory;
    runtime::Memory places_on_gpu;
    /// A graph has the address of `memory`, so the number of resident experts stays as it is.
    std::atomic<bool> captured = false;

    explicit Tenant(const gpu::ExpertsSource& source);

    int64_t experts() const { return std::ssize(places); }
    Whereabouts at(const uint8_t* first_place, const void* places_of_experts) const;
};

/// Shares some of the GPU's memory among layers: the experts with the highest counts get it, whatever their layer.
class Budget final : public gpu::Placement {
  public:
    Budget(Gpu& gpu, const Workers& host, int64_t bytes) : gpu_(gpu), host_(host), bytes_(bytes) {}

    /// Nothing moves until the next call, by which time the other layers may have come.
    void add(const std::shared_ptr<Tenant>& tenant);
    /// Keeps the experts where they are, for a call.
    std::shared_lock<std::shared_mutex> hold(bool capturing = false);

    PerExpert routing_counts() override;
    void set_routing_counts(const PerExpert& counts) override;
    void rebalance() override;
    PerExpert resident_experts() override;

  private:
    using Tenants = std::vector<std::shared_ptr<Tenant>>;

    std::unique_lock<std::shared_mutex> stop_calls();
    Tenants living() const;
    std::vector<std::vector<bool>> choose(const Tenants& tenants) const;
    void settle();

    Gpu& gpu_;
    const Workers& host_;
    int64_t bytes_;
    std::shared_mutex mutex_;
    /// Held on the way to `mutex_`, so that a steady flow of calls cannot keep a rebalance waiting.
    std::mutex turnstile_;
    std::vector<std::weak_ptr<Tenant>> tenants_;
    bool settled_ = true;
};

}  // namespace moeq::cuda
