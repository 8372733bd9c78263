#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "moeq/export.h"
#include "moeq/format.hpp"
#include "moeq/memory.hpp"

namespace moeq {

/// A host's parallel-for: calls `work(job, i)` once for each i below `workers`, and returns when all have.
/// The calls may run in any order and on any number of threads, one included.
using Executor = std::function<void(int workers, void (*work)(void* job, int worker), void* job)>;

struct ContextOptions {
    /// 0: `OMP_NUM_THREADS`, or else the physical cores that affinity and the cgroup quota allow.
    int threads = 0;
    /// "cpu", "cuda", "cuda:N" or "metal".
    std::string device = "cpu";
    /// Slices of each matrix, each with its own memory and threads. 0: one for each NUMA node.
    int partitions = 0;
    /// One of `isas()`. Empty: `MOEQ_ISA` if it is set, otherwise the best.
    std::string isa = {};
    /// Empty: OpenMP.
    Executor executor = {};
    /// On a GPU: the bytes that the routed experts of all layers may take there. The others run on the CPU.
    std::optional<int64_t> vram_budget = {};
    /// With a budget: an expert that gets this many tokens is copied to the GPU for the call. 0 measures the point
    /// where that pays.
    int64_t stream_tokens = 0;
    /// Keeps every thread on a busy machine. For a host whose own OpenMP regions come between short calls: GNU OpenMP
    /// would end and start threads at every change of their number.
    bool steady_threads = false;
    /// On the CPU: the bytes that the routed experts of all layers may take in memory. A `Checkpoint` then reads them
    /// from its files as calls need them.
    std::optional<int64_t> ram_budget = {};
};

/// [layer][expert], for the layers that share a budget, in the order that they were built.
using PerExpert = std::vector<std::vector<int64_t>>;

/// The device, threads and scratch memory that the layers of a model share. Copies refer to one context.
class MOEQ_API Context {
  public:
    /// The process's own context.
    Context();
    /// A new context.
    explicit Context(const ContextOptions& options);
    /// The context that everyone who asks for these options shares. They must not name an executor or a budget.
    static Context shared(const ContextOptions& options);

    int threads() const;
    int partitions() const;
    const char* device() const;
    const char* isa() const;
    /// Scratch memory held now: one buffer for each call that has run at the same time as others.
    int64_t scratch_bytes() const;
    /// Whether a GPU has skipped an id outside the range since this was last asked. It sees the calls that are done.
    bool take_bad_id_flag() const;

    /// Nothing without a `ram_budget`.
    std::optional<CacheStats> cache_stats() const;

    /// With a `vram_budget`: how many tokens each expert has had. Set them to carry a placement from one run to the
    /// next.
    PerExpert routing_counts() const;
    void set_routing_counts(const PerExpert& counts) const;
    /// Moves the most used experts to the GPU. Other threads may be making calls.
    void rebalance() const;
    /// 1 for the experts that are on the GPU, and 0 for the others.
    PerExpert resident_experts() const;

    /// Internal.
    struct State;
    State& state() const { return *state_; }

  private:
    std::shared_ptr<State> state_;
};

/// "major.minor.patch"
MOEQ_API const char* version();
/// The CPU paths that this machine can run, best first.
MOEQ_API std::vector<std::string> isas();
/// The devices that this build finds on this machine: "cpu", then "cuda:0" and so on, or "metal".
MOEQ_API std::vector<std::string> devices();
/// Whether this build has kernels for the format on the device.
MOEQ_API bool supports(Format format, std::string_view device = "cpu");

}  // namespace moeq
