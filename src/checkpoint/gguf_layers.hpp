#pragma once

#include "checkpoint/gguf_model.hpp"
#include "checkpoint/rotation.hpp"

namespace moeq::gguf {

/// Finds a model's MoE layers by llama.cpp's names for keys and tensors.
class Layers : public LayerSource {
  public:
    explicit Layers(const std::filesystem::path& any_shard, Extent extent = Extent::whole,
                    Scope wanted = Scope::layers);

    LayerWeights read(int number, Depth depth) const override;
    std::vector<std::string> tensor_names() const override;
    std::optional<Weights> tensor(const std::string& name) const override;
    const MappedFile* file_of(const std::string& name) const override;

  private:
    class Reader;

    const File& first() const { return model_.shards()[0]; }
    std::string key(const char* name) const { return concat(architecture, ".", name); }
    int64_t count(const char* name, int64_t most) const;
    void check_no_block_is_missing(int64_t blocks) const;
    void read_routing(int64_t blocks);

    Model model_;
    Rotation rotation_;
    int64_t hidden_;
    int64_t experts_;
    RouterConfig routing_;
};

}  // namespace moeq::gguf
