#pragma once

#include "moeq/router.hpp"

namespace moeq {

/// What a model family's files leave unsaid. Routing cannot be told from tensors, so it is never guessed.
struct Family {
    const char* name;  ///< general.architecture
    Scoring scoring;
    bool normalize;
};

inline constexpr Family kFamilies[] = {
    {"llama", Scoring::softmax, true},  // Mixtral
    {"qwen3moe", Scoring::softmax, true},
    {"granitemoe", Scoring::softmax, true},
    {"olmoe", Scoring::softmax, false},
};

}  // namespace moeq
