#pragma once

#include <unistd.h>

#include <array>
#include <map>
#include <mutex>

#include "metal/jobs.hpp"
#include "metal/runtime.hpp"
#include "support/probe.hpp"

namespace moeq::metal {

/// All the kernels, as one text.
extern const char* const kSource;

/// The function constants of kernels/common.metal.
struct Variant {
    int32_t format = 0;
    int32_t gate_format = msl::kNoGate;
    int32_t tile_tokens = 0;
    int32_t operand_bytes = 0;
};

/// Pages that both the host and the GPU can reach.
struct Memory {
    Pages pages;
    runtime::Buffer buffer;

    template <class T>
    int64_t offset_of(T* on_host) const {
        return reinterpret_cast<const uint8_t*>(on_host) - pages.data();
    }
    /// For a job. Null stays null.
    template <class T>
    T* on_gpu(T* on_host) const {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return on_host != nullptr ? reinterpret_cast<T*>(buffer.address + offset_of(on_host)) : nullptr;
    }
};

/// The GPU, as the code that dispatches kernels sees it.
class Gpu {
  public:
    explicit Gpu(const Probe& probe);

    const runtime::Device& device() const { return device_; }
    const Probe& probe() const { return probe_; }
    Memory share(const Pages& pages) const { return {pages, runtime::wrap(device_, pages)}; }
    int64_t scratch_bytes() const;

    /// Calls take turns, and what follows is for the one whose turn it is.
    std::unique_lock<std::mutex> take_turn() const;
    /// Made on first use.
    runtime::Handle pipeline(const char* kernel, const Variant& variant);
    /// It only grows.
    const Memory& scratch(size_t bytes);

  private:
    runtime::Device device_;
    const Probe& probe_;
    pid_t process_ = getpid();
    mutable std::mutex mutex_;
    std::map<std::pair<std::string, std::array<int32_t, 4>>, runtime::Handle> pipelines_;
    Memory scratch_;
};

template <class Job>
std::vector<std::byte> bytes_of(const Job& job) {
    const std::span bytes = std::as_bytes(std::span(&job, 1));
    return {bytes.begin(), bytes.end()};
}

}  // namespace moeq::metal
