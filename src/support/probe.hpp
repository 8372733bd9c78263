#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

namespace moeq {

/// A way into a context's kernels, for `moeq bench` and `moeq verify`. Set it before building operators.
struct Probe {
    /// The tokens and weight rows that a GEMM takes together. 0 is the device's own choice.
    int tile_tokens = 0;
    int tile_rows = 0;
    /// Gets the plan and the intermediate of each call of some experts, as the device holds them, with zeros in gaps.
    std::function<void(const char* name, std::span<const std::byte> bytes)> sink = {};

    template <class T>
    void record(const char* name, const T* values, int64_t count) const {
        if (sink) sink(name, std::as_bytes(std::span(values, count)));
    }
};

}  // namespace moeq
