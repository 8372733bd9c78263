#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "moeq/export.h"
#include "moeq/format.hpp"

namespace moeq {

/// A host's parallel-for: calls `work(job, i)` once for each i below `workers`, and returns when all have.
/// The calls may run in any order and on any number of threads, one included.
using Executor = std::function<void(int workers, void (*work)(void* job, int worker), void* job)>;

struct ContextOptions {
    /// 0: the physical cores that affinity and the cgroup quota allow.
    int threads = 0;
    std::string device = "cpu";
    /// Tensor-parallel slices of each expert; 0 lets moeq choose.
    int partitions = 0;
    /// One of `isas()`. Empty: `MOEQ_ISA` if it is set, otherwise the best.
    std::string isa = {};
    /// Empty: OpenMP.
    Executor executor = {};
};

/// The device, threads and scratch memory that the layers of a model share. Copies refer to one context.
class MOEQ_API Context {
  public:
    /// The process's own context.
    Context();
    /// A new context.
    explicit Context(const ContextOptions& options);
    /// The context that everyone who asks for these options shares. They must not name an executor.
    static Context shared(const ContextOptions& options);

    int threads() const;
    int partitions() const;
    const char* device() const;
    const char* isa() const;
    /// Scratch memory held now: one buffer for each call that has run at the same time as others.
    int64_t scratch_bytes() const;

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
/// Whether this build has kernels for the format on the device.
MOEQ_API bool supports(Format format, std::string_view device = "cpu");

}  // namespace moeq
