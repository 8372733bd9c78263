#include "moeq/checkpoint.hpp"

#include <algorithm>
#include <atomic>

#include "checkpoint/gguf_layers.hpp"
#include "checkpoint/hf_layers.hpp"
#include "checkpoint/memory_check.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "support/fork_safe_mutex.hpp"
#include "support/system.hpp"

namespace moeq {
namespace {

std::unique_ptr<LayerSource> open_source(const std::filesystem::path& path, Scope scope) {
    require(path.native().find('\0') == std::string::npos, "path ", quote(path.native()), " has a null character");
    std::error_code unreadable;
    if (is_directory(path, unreadable)) return hf::open_folder(path, scope);
    if ((path.extension() == ".safetensors" || path.extension() == ".json") && exists(path, unreadable)) {
        return hf::open_folder(path.has_parent_path() ? path.parent_path() : ".", scope);
    }
    return std::make_unique<gguf::Layers>(path, gguf::Extent::whole, scope);
}

/// The host's available memory, if this context packs into it. A GPU without a budget keeps nothing on the host, and
/// reports its own lack of memory.
std::optional<int64_t> room_for_packing(const Context& context) {
    const auto& gpu = context.state().gpu;
    return !gpu || gpu->placement() != nullptr ? available_memory() : std::nullopt;
}

int64_t routed_bytes(const LayerWeights& layer) {
    return (layer.gate ? layer.gate->packed_bytes() : 0) + layer.up.packed_bytes() + layer.down.packed_bytes();
}

}  // namespace

struct Checkpoint::State {
    std::unique_ptr<LayerSource> source;
    std::vector<std::filesystem::path> files;
    /// Of all the layers that can be read.
    int64_t packed_bytes = 0;
    mutable std::atomic<int> widens = -1;  // until it is decided
    /// The memory that was available before any layer was built, and the cache for contexts that have none.
    mutable std::optional<int64_t> first_available;
    mutable std::optional<ExpertCache> own_cache;

    State(const std::filesystem::path& path, Scope scope) : source(open_source(path, scope)) {
        for (const MappedFile& file : source->files) files.push_back(file.path());
        // A damaged layer is found now. One that is merely beyond this build does not keep the others from use.
        for (const int number : source->numbers) {
            try {
                const LayerWeights layer = read(number, Depth::headers);
                packed_bytes += scope == Scope::layers ? layer.packed_bytes() : routed_bytes(layer);
            } catch (const Error& error) {
                if (error.status() != Status::unsupported) throw;
            }
        }
    }

    /// A matrix that had to be decoded lies in no file.
    bool holds(std::span<const std::byte> part) const {
        return std::ranges::any_of(source->files, [&](const MappedFile& file) { return file.holds(part); });
    }

    /// Releasing a file's pages loses nothing.
    PackOptions packing(bool widen) const {
        const auto release = [this](std::span<const std::byte> part) {
            if (holds(part)) MappedFile::release(part);
        };
        return {release, widen};
    }

    /// What these experts of a layer stream through, if they do. The caller is taken to want as many of every layer.
    std::optional<ExpertCache> cache_for(const Context& context, int layer, const Weights& experts) const {
        if (context.state().cache || context.state().multiplier) return context.state().cache;
        const std::optional<int64_t> budget = ram_budget_setting(), available = available_memory();
        const int64_t needed = packed_bytes / read(layer, Depth::headers).up.shape.experts * experts.shape.experts;
        const ExpertCache wanted(budget);  // not under the lock, since it may take another
        const auto lock = ForkSafeMutex<State>::lock();
        if (!first_available) first_available = available.value_or(INT64_MAX) / local_ranks();
        if (!budget && (!is_too_large_to_pack(needed, *first_available) || !holds(experts.expert(0)))) return {};
        return own_cache ? own_cache : own_cache.emplace(wanted);
    }

    /// Experts from one version of a file must not meet weights from another.
    void check_unchanged() const {
        for (const MappedFile& file : source->files) file.check_unchanged();
    }

    std::vector<PackedWeights> stream(const ExpertCache& cache, int layer, std::span<const Weights> views,
                                      const Context& context) const {
        std::vector<FileMapping> mappings;
        for (const MappedFile& file : source->files) mappings.push_back({file.whole_path(), file.bytes()});
        check_unchanged();
        std::vector<PackedWeights> streamed = cache.stream(layer, views, mappings, context);
        check_unchanged();
        return streamed;
    }

    [[noreturn]] void fail_to_find(const std::string& name) const {
        fail(Status::invalid_argument, printable(files[0].native()), " has no tensor ", quote(name));
    }

    LayerWeights read(int number, Depth depth) const {
        const std::vector<int>& numbers = source->numbers;
        if (numbers.empty()) source->files[0].refuse("has no experts under names that moeq knows");
        require(std::ranges::binary_search(numbers, number), "layer ", number, " is not among the MoE layers of ",
                printable(files[0].native()), ", which are ", numbers.size(), " of the blocks from ", numbers.front(),
                " to ", numbers.back());
        LayerWeights layer;
        blame(source->files[0], concat("layer ", number), [&] {
            layer = source->read(number, depth);
            if (depth == Depth::headers) layer.token_experts = {};
            if (source->scope == Scope::layers) return layer.validate();
            check_experts(layer.gate ? &layer.gate->shape : nullptr, layer.up.shape, layer.down.shape, layer.experts);
        });
        return layer;
    }
};

Checkpoint::Checkpoint(const std::filesystem::path& path, Scope scope)
    : state_(std::make_shared<const State>(path, scope)) {}

const std::string& Checkpoint::architecture() const { return state_->source->architecture; }

bool Checkpoint::knows_family() const { return state_->source->family != &kUnknownFamily; }

const std::string& Checkpoint::layer_prefix() const { return state_->source->prefix; }

const std::vector<std::filesystem::path>& Checkpoint::files() const { return state_->files; }

const std::vector<int>& Checkpoint::moe_layers() const { return state_->source->numbers; }

LayerWeights Checkpoint::weights(int layer) const {
    for (const MappedFile& file : state_->source->files) file.check_not_cut_short();
    return state_->read(layer, Depth::whole);
}

Layer Checkpoint::layer(int layer, const Options& options) const {
    require(state_->source->scope == Scope::layers, "this checkpoint was opened for its experts only");
    require(options.repack || !options.context.state().cache, "the context has a ram_budget, and repack is off");
    const LayerWeights source = weights(layer);
    if (const auto cache = options.repack ? state_->cache_for(options.context, layer, source.up) : std::nullopt) {
        std::vector<Weights> routed = {source.up, source.down};
        if (source.gate) routed.push_back(*source.gate);
        const std::vector<PackedWeights> streamed = state_->stream(*cache, layer, routed, options.context);
        const auto gate = source.gate ? std::optional<Operand>(streamed[2]) : std::nullopt;
        return {source, Experts(gate, streamed[0], streamed[1], source.experts, options), options,
                state_->packing(false)};
    }
    const PackOptions packing = state_->packing(widens());
    if (options.repack)
        check_fits(layer, source.packed_bytes(options.context, packing), room_for_packing(options.context));
    return Layer(source, options, packing);
}

std::vector<PackedWeights> Checkpoint::pack(int layer, std::span<const Weights> views, const Context& context) const {
    const auto are_routed = [&](const Weights& view) {
        return view.shape.experts > 1 && view.shape.experts == views[0].shape.experts;
    };
    if (!views.empty() && std::ranges::all_of(views, are_routed)) {
        if (const auto cache = state_->cache_for(context, layer, views[0]))
            return state_->stream(*cache, layer, views, context);
    }
    const PackOptions packing = state_->packing(widens());
    int64_t needed = 0;
    for (const Weights& view : views) needed += view.packed_bytes(context, packing);
    check_fits(layer, needed, room_for_packing(context));
    std::vector<PackedWeights> packed;
    packed.reserve(views.size());
    for (const Weights& view : views) packed.push_back(view.pack(context, packing));
    return packed;
}

void Checkpoint::release(const Weights& view) const {
    const PackOptions packing = state_->packing(false);
    for (int64_t expert = 0; expert < view.shape.experts; ++expert) packing.consumed(view.expert(expert));
}

bool Checkpoint::streams(const Context& context) const {
    return !moe_layers().empty() &&
           state_->cache_for(context, moe_layers().back(), weights(moe_layers().back()).up).has_value();
}

bool Checkpoint::widens() const {
    if (state_->widens < 0) {
        int64_t bytes = 0;
        for (const MappedFile& file : state_->source->files) bytes += std::ssize(file.bytes());
        state_->widens = should_widen(bytes) ? 1 : 0;
    }
    return state_->widens != 0;
}

std::vector<std::string> Checkpoint::tensor_names() const { return state_->source->tensor_names(); }

Weights Checkpoint::tensor(const std::string& name) const {
    if (const MappedFile* file = state_->source->file_of(name)) file->check_not_cut_short();
    const std::optional<Weights> found = state_->source->tensor(name);
    if (!found) state_->fail_to_find(name);
    return *found;
}

const std::filesystem::path& Checkpoint::file_of(const std::string& name) const {
    const MappedFile* file = state_->source->file_of(name);
    if (file == nullptr) state_->fail_to_find(name);
    return file->path();
}

}  // namespace moeq
