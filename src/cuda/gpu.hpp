#pragma once

#include "cuda/features.hpp"
#include "cuda/jobs.hpp"
#include "cuda/kernels.hpp"
#include "cuda/scratch.hpp"
#include "support/probe.hpp"

namespace moeq::cuda {

/// One GPU, as the code that launches kernels sees it.
struct Gpu {
    int index;
    runtime::Properties properties;
    int architecture;
    Features features = Features::allowed();
    StreamScratch scratch;
    /// In pinned memory, so that the host can look without waiting.
    runtime::Memory bad_id;
    const Probe& probe;

    Gpu(int index, const Probe& probe);

    /// If the probe records: clears scratch, so that its gaps are the same in every run.
    void clear_for_probe(const gpu::Scratch& leased, size_t bytes, runtime::Stream stream) const;
    /// If the probe records: waits, and gives it a copy.
    void record(const char* name, const void* data, size_t bytes, runtime::Stream stream) const;

    int32_t* bad_id_flag() const { return reinterpret_cast<int32_t*>(bad_id.get()); }

    template <class Job>
    void launch(KernelOf<Job> kernel, const Job& job, int64_t blocks, int threads, int shared_bytes,
                runtime::Stream stream) const {
        const bool dependent = architecture >= 90 && features.dependent_launch;
        if (blocks > 0) runtime::launch({blocks, threads, shared_bytes, stream, dependent}, kernel, job);
    }
};

/// A copy on the current device, or null if there are no bytes.
runtime::Memory upload(std::span<const std::byte> bytes);

void copy_matrix(const Matrix& to, const ConstMatrix& from, runtime::Stream stream);

/// Divides a call's time on its stream among the stages, if the call asks.
class StageTimer {
  public:
    explicit StageTimer(const CallOptions& call) : call_(call) { lap(nullptr); }

    void lap(double StageTimes::* stage) {
        if (call_.times == nullptr) return;
        runtime::record(laps_.emplace_back(runtime::make_event(true), stage).first, call_.stream);
    }
    void finish() const;

  private:
    CallOptions call_;
    std::vector<std::pair<runtime::Event, double StageTimes::*>> laps_;
};

}  // namespace moeq::cuda
