#pragma once

#include "cuda/gpu.hpp"
#include "threads/workers.hpp"

namespace moeq::cuda {

/// Compares small products by the kernels that use `gpu.features` with those of the plain ones. If they differ, it
/// turns off as few as it must, and says so on stderr.
void keep_working_features(Gpu& gpu, const Workers& host);

}  // namespace moeq::cuda
