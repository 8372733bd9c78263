#include "moeq/checkpoint.hpp"

#include <algorithm>

#include "checkpoint/gguf_layers.hpp"
#include "checkpoint/memory_check.hpp"
#include "support/system.hpp"

namespace moeq {

struct Checkpoint::State {
    gguf::Model model;
    gguf::Layers layers{model};
    std::string architecture = layers.family().name;
    std::vector<std::filesystem::path> files;

    explicit State(const std::filesystem::path& path) : model(path) {
        for (const gguf::File& shard : model.shards()) files.push_back(shard.mapping().path());
        // A damaged layer is found now. One that is merely beyond this build does not keep the others from use.
        for (const int number : layers.numbers()) {
            try {
                layers.read(number);
            } catch (const Error& error) {
                if (error.status() != Status::unsupported) throw;
            }
        }
    }
};

Checkpoint::Checkpoint(const std::filesystem::path& path) : state_(std::make_shared<const State>(path)) {}

const std::string& Checkpoint::architecture() const { return state_->architecture; }

const std::vector<std::filesystem::path>& Checkpoint::files() const { return state_->files; }

const std::vector<int>& Checkpoint::moe_layers() const { return state_->layers.numbers(); }

LayerWeights Checkpoint::weights(int layer) const {
    const std::vector<int>& numbers = moe_layers();
    require(std::binary_search(numbers.begin(), numbers.end(), layer), "layer ", layer,
            " is not among the MoE layers of ", printable(files()[0].native()), ", which are ", numbers.size(),
            " of the blocks from ", numbers.front(), " to ", numbers.back());
    return state_->layers.read(layer);
}

Layer Checkpoint::layer(int layer, const Options& options) const {
    const LayerWeights source = weights(layer);
    if (options.repack) check_fits(layer, source, available_memory());
    return Layer(source, options, {.consumed = MappedFile::release});
}

}  // namespace moeq
