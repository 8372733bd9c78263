#pragma once

// The buffer type that holds weights in moeq's layout. Only tensors that are not packed take memory
// at their addresses. Reads and writes behave as on any other buffer.

#include <atomic>
#include <cstdint>
#include <vector>

#include "host/nodes.hpp"
#include "moeq/weights.hpp"

namespace moeq::plugin {

/// `device` owns the type.
ggml::BufferType* packed_buffer_type(ggml::Device* device);
bool is_packed_type(ggml::BufferType* type);
bool in_packed_buffer(const Tensor& tensor);

/// Whether a tensor of such a buffer is packed now, so that its address holds nothing.
bool is_packed(const Tensor& tensor);
/// As `weights_in`, for a tensor of such a buffer. It is packed now, if it was not when it was written.
std::vector<PackedWeights> packed_weights(const Tensor& tensor);

/// Over all such buffers.
struct PackedTotals {
    std::atomic<int> expert_tensors;
    std::atomic<int> dense_tensors;
    std::atomic<int> widened_tensors;
    std::atomic<int> streamed_tensors;  ///< Which the other numbers leave out.
    std::atomic<int64_t> bytes;
    /// Counts writes and frees, after which anything built from a tensor may be out of date.
    std::atomic<uint64_t> changes;
};
PackedTotals& packed_totals();

}  // namespace moeq::plugin
