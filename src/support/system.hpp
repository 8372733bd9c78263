#pragma once

// What the operating system lets this process use. Tests pass a `root` that holds their own /proc and /sys.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/compiler.hpp"

namespace moeq {

/// The processor's model name, or "unknown".
MOEQ_TOOLS_API std::string cpu_name();

/// The logical CPUs in the process's affinity mask.
std::vector<int> allowed_cpus();

/// Before another program starts. Asked to bind threads, OpenMP has bound the main one, and that program would inherit
/// its one CPU.
MOEQ_TOOLS_API void release_affinity();

/// For a thread that sleeps most of the time: it may run on any allowed CPU, gets one at once when it wakes, and takes
/// no signals.
void become_prompt_helper();

/// The physical cores among `cpus`, or the cgroup's CPU quota if that is less.
int usable_cores(std::span<const int> cpus, const std::filesystem::path& root = "/");

/// OMP_NUM_THREADS if that is a positive number, and otherwise the usable cores. No more than OMP_THREAD_LIMIT.
int default_threads();

/// The processes that torchrun or Open MPI has started on this machine for one job, or 1.
int local_ranks();

struct ThreadTimes {
    std::chrono::nanoseconds ran{};
    std::chrono::nanoseconds waited{};  ///< Ready to run, with no core.
};

/// Of the calling thread, since it began. Zeros where the system does not tell. It allocates nothing.
ThreadTimes thread_times(const char* file = "/proc/thread-self/schedstat");

/// The bytes that can be allocated without swapping or passing a cgroup limit, where the system tells.
MOEQ_TOOLS_API std::optional<int64_t> available_memory(const std::filesystem::path& root = "/");

}  // namespace moeq
