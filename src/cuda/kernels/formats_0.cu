#include "cuda/kernels/formats.hpp"

template moeq::cuda::FormatKernels moeq::cuda::format_kernels_in_part<0>(int index);
