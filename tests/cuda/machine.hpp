#pragma once

// What the CUDA tests need to know about what they run on. hardware.cpp answers for a GPU, and emulation/runtime.cpp
// for the emulation.

#include <functional>
#include <string>
#include <vector>

namespace moeq::test {

bool is_emulated();
std::vector<std::string> gpu_kinds();
void select_gpu(const std::string& kind);
/// Makes a graph of what `work` puts on the stream, and returns what launches it there.
std::function<void()> capture(void* stream, const std::function<void()>& work);

}  // namespace moeq::test
