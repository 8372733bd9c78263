#pragma once

// The calls that moeq makes of Metal. Each throws if it fails. apple/runtime.mm has the real ones, and tests/metal
// those that run on the host.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/pages.hpp"

namespace moeq::metal::runtime {

using Handle = std::shared_ptr<void>;

struct Device {
    Handle handle;
    std::string name;
};

struct Buffer {
    Handle handle;
    uint64_t address = 0;  ///< On the GPU.
};

struct Dispatch {
    Handle pipeline;
    std::vector<std::byte> job;
    /// What the job points into, besides the buffer that is written.
    std::vector<Buffer> reads;
    /// In threadgroups.
    int64_t width;
    int64_t height;
    /// In their place: where in the written buffer an earlier dispatch has left the grid.
    std::optional<int64_t> grid_offset;
    int threads;
    int shared_bytes;  ///< A multiple of 16.
};

/// Empty if there is a GPU that can run the kernels.
std::string why_no_device();
/// Compiles the source.
Device open(const char* source);
/// The same memory, not a copy. The buffer keeps it alive.
Buffer wrap(const Device& device, const Pages& pages);
/// Function constant i is `constants[i]`.
Handle make_pipeline(const Device& device, const char* kernel, std::span<const int32_t> constants);
/// Runs them one after another, and waits. Returns the seconds that the GPU took.
double run(const Device& device, std::span<const Dispatch> dispatches, const Buffer& written);

}  // namespace moeq::metal::runtime
