#pragma once

// What a program's other libraries do with streams, and moeq does not.

#include <functional>

#include "cuda/runtime.hpp"

namespace moeq::cuda::runtime {

bool is_idle(Stream stream);
void begin_capture(Stream stream);
/// Returns what launches the graph on a stream.
std::function<void(Stream)> end_capture(Stream stream);

}  // namespace moeq::cuda::runtime
