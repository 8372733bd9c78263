#pragma once

#include <vector>

#include "checkpoint/families.hpp"
#include "checkpoint/gguf_model.hpp"
#include "moeq/layer.hpp"

namespace moeq::gguf {

/// Finds a model's MoE layers by llama.cpp's names for keys and tensors.
class Layers {
  public:
    explicit Layers(const Model& model);

    const Family& family() const { return *family_; }
    const std::vector<int>& numbers() const { return numbers_; }
    LayerWeights read(int number) const;

  private:
    class Reader;

    const Model& model_;
    const Family* family_;
    int64_t hidden_;
    int64_t experts_;
    int top_k_;
    std::vector<int> numbers_;
};

}  // namespace moeq::gguf
