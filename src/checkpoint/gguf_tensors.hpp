#pragma once

#include "checkpoint/gguf_model.hpp"
#include "checkpoint/ledger.hpp"
#include "checkpoint/rotation.hpp"

namespace moeq::gguf {

/// Turns the tensors under a prefix into Weights, and remembers which it has used.
class TensorReader {
  public:
    TensorReader(const Model& model, const Rotation& rotation, std::string prefix, const Keeper& keeper)
        : model_(model), rotation_(rotation), prefix_(std::move(prefix)), keeper_(keeper) {}

    bool has(const std::string& name) const { return model_.tensors().contains(prefix_ + name); }
    Located find(const std::string& name);
    /// `wanted.rows` and `wanted.cols` may be kAny.
    Weights take(const std::string& name, Shape wanted);
    /// `stem`.weight, with the factors in `stem`.scale.
    Weights take_scaled(const std::string& stem, const Shape& wanted);
    /// Empty if the tensor is absent and not required.
    std::vector<float> floats(const std::string& name, const Shape& shape, bool required = false);
    /// A tensor of any shape. All else that shares a weight's stem must be harmless.
    Weights take_alone(const std::string& name);

    /// Refuses an unused tensor whose name starts with `start`, unless `is_exempt(name)`.
    void refuse_leftovers(const std::string& start, const char* module,
                          const std::function<bool(std::string_view)>& is_exempt) const;

  private:
    const Model& model_;
    const Rotation& rotation_;
    std::string prefix_;
    const Keeper& keeper_;
    Ledger ledger_;
};

}  // namespace moeq::gguf
