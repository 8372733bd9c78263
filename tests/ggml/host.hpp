#pragma once

#include <ggml-cpp.h>

#include <cstdint>
#include <vector>

namespace moeq::test {

/// By name, with the plug-in loaded and counting its calls.
ggml_backend_dev_t device(const char* name);
ggml_backend_buffer_type_t packed_type();
ggml_context_ptr new_context();

std::vector<float> gaussian(int64_t count, float sigma, unsigned seed);
/// Gaussian weights for the tensor, through ggml's quantizer.
std::vector<uint8_t> random_bytes(const ggml_tensor& tensor, unsigned seed);

template <class T = uint8_t>
std::vector<T> contents(const ggml_tensor* tensor) {
    std::vector<T> values(ggml_nbytes(tensor) / sizeof(T));
    ggml_backend_tensor_get(tensor, values.data(), 0, ggml_nbytes(tensor));
    return values;
}

}  // namespace moeq::test
