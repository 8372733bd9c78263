#pragma once

#include <ggml-backend.h>

namespace moeq::plugin {

/// A stream that computes claimed nodes, before it returns.
ggml_backend_t new_backend(ggml_backend_dev_t device);

/// llama.cpp calls this before each graph.
void set_threads(ggml_backend_t backend, int threads);

}  // namespace moeq::plugin
