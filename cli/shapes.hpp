#pragma once

namespace moeq::cli {

/// A layer that `bench` can time without a model.
struct NamedShape {
    const char* name;
    int hidden;
    int intermediate;  ///< The rows, if dense.
    int experts;       ///< 0: a dense matrix.
    int top_k;
    int layers;
    const char* format;
};

inline constexpr NamedShape kShapes[] = {
    {"qwen3-30b", 2048, 768, 128, 8, 48, "q4_k"},
    {"fine-grained", 2560, 640, 512, 10, 1, "q2_0"},
    {"gpt-oss-20b", 2880, 2880, 32, 4, 24, "mxfp4"},
    {"deepseek-v3", 7168, 2048, 32, 8, 58, "q4_k"},  // 32 of its 256 experts
    {"dense", 4096, 14336, 0, 1, 1, "q4_k"},
};

}  // namespace moeq::cli
