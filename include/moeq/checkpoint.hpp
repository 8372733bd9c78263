#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "moeq/export.h"
#include "moeq/layer.hpp"
#include "moeq/options.hpp"

namespace moeq {

/// The MoE layers of a model on disk. Opening maps the files and reads only their headers.
/// What it returns keeps the mapping alive.
class MOEQ_API Checkpoint {
  public:
    /// With `experts`, a layer is its routed experts alone, for a host that has the rest. Then the model may be of any
    /// family, `weights` leaves all else empty, and `layer` is refused.
    enum class Scope { layers, experts };

    /// A GGUF file, any shard of one, or a Hugging Face folder.
    explicit Checkpoint(const std::filesystem::path& path, Scope scope = Scope::layers);

    /// GGUF's general.architecture, or the model_type of config.json.
    const std::string& architecture() const;
    /// If not, the caller must know the experts' activation.
    bool knows_family() const;
    const std::vector<std::filesystem::path>& files() const;
    /// The numbers of the blocks that have experts, ascending.
    const std::vector<int>& moe_layers() const;

    /// Views of a layer's tensors in the file.
    LayerWeights weights(int layer) const;
    /// Packs the layer, and releases the file pages that it came from. On the CPU its routed experts are streamed
    /// instead if the context has a `ram_budget`, if `MOEQ_RAM_BUDGET` is set, or if the model does not fit in memory.
    /// Without `options.repack` it runs from the file. Each call builds a new layer.
    Layer layer(int layer, const Options& options = {}) const;
    /// The same for some of a layer's matrices: views from `weights`, or selections of their experts.
    std::vector<PackedWeights> pack(int layer, std::span<const Weights> views, const Context& context = {}) const;
    /// Lets the system take back the pages of the files that a view has touched. It stays valid.
    void release(const Weights& view) const;
    /// Whether `layer` streams the routed experts, for this context.
    bool streams(const Context& context = {}) const;
    /// Whether `layer` and `pack` set `PackOptions::widen`: as `MOEQ_WIDEN` says, or else if the whole model had room
    /// for that when this was first asked.
    bool widens() const;

    /// Of every tensor in the files, in order.
    std::vector<std::string> tensor_names() const;
    /// A view of any tensor of a GGUF file, or of a matrix in a folder, with its scales. In a folder a quantized one is
    /// named as it was before, such as "q_proj.weight".
    Weights tensor(const std::string& name) const;
    /// What the names of the layers' tensors start with, up to a layer's number.
    const std::string& layer_prefix() const;
    /// The shard that one of `tensor_names` is read from.
    const std::filesystem::path& file_of(const std::string& name) const;

  private:
    struct State;
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
