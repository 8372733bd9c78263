#include "checkpoint/hf_layers.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "checkpoint/hf_experts.hpp"
#include "checkpoint/hf_shards.hpp"
#include "moe/arguments.hpp"

namespace moeq::hf {
namespace {

/// Collects the tensors of one layer.
class LayerReader {
  public:
    LayerReader(const Tensors& tensors, const Config& config, const TensorNames& names, std::string prefix, int number,
                Keeper keeper)
        : config_(config),
          family_(*config.family),
          names_(names),
          prefix_(std::move(prefix)),
          block_(prefix_ + names_.block),
          number_(number),
          keeper_(std::move(keeper)),
          matrices_(tensors, config, keeper_),
          experts_(matrices_, config, keeper_) {}

    LayerWeights read(Scope scope) {
        LayerWeights layer{.routing = config_.routing, .owner = keeper_.owner()};
        if (scope == Scope::layers) read_router(layer);
        layer.experts = {.activation = config_.activation_of(number_, false),
                         .weight_before_expert = family_.has(kWeightBefore)};
        std::vector<std::string> modules = experts_.read_routed(block_, layer);
        if (scope == Scope::experts) {
            matrices_.find(block_ + "experts.e_score_correction_bias");  // the router's
        } else {
            if (names_.shared != nullptr) read_shared(layer, modules.emplace_back(prefix_ + names_.shared));
            if (config_.is_latent) layer.latent = read_latent();
            if (family_.has(kBranch)) read_branch(layer);
            modules.push_back(family_.has(kBranch) ? block_ + "router." : block_);
        }
        for (const std::string& module : modules) matrices_.refuse_leftovers(module);
        return layer;
    }

  private:
    void read_router(LayerWeights& layer) {
        const std::string router = block_ + names_.router;
        layer.router = matrices_.read(router + ".weight", 0, config_.experts, config_.hidden);
        layer.mixer_jitter = config_.mixer_jitter;
        if (family_.has(kBiased))
            layer.router_bias = keeper_.keep(matrices_.floats(router + ".bias", {config_.experts}, true));
        const Tensor* table = config_.layers[number_] == LayerKind::routed_by_token_id
                                  ? &matrices_.take(router + ".tid2eid")
                                  : matrices_.find(router + ".tid2eid");
        if (family_.has(kSelectionBias)) {
            layer.routing.bias = matrices_.floats(block_ + names_.selection_bias, {config_.experts}, table == nullptr);
        }
        if (table == nullptr) return;
        const int64_t top_k = layer.routing.top_k;
        if ((table->dtype != "I32" && table->dtype != "I64") || table->shape.size() != 2 || table->shape[1] != top_k ||
            table->data.empty()) {
            table->reject("must have ", top_k, " I32 or I64 for each token");
        }
        layer.token_experts = {table->data.data(), table->dtype == "I32" ? DType::i32 : DType::i64, table->shape[0],
                               top_k};
    }

    void read_shared(LayerWeights& layer, const std::string& prefix) {
        layer.shared = experts_.read_shared(prefix, config_.has_shared_expert);
        if (!layer.shared) return;
        layer.shared->activation = config_.activation_of(number_, true);
        if (family_.has(kGatedShared))
            layer.shared->output_gate = matrices_.read(block_ + "shared_expert_gate.weight", 0, 1, config_.hidden);
    }

    RmsNorm read_norm(const std::string& name, int64_t cols) {
        return {keeper_.keep_decoded(matrices_.float_tensor(name, {cols})), config_.norm_epsilon};
    }

    /// Under Nemotron's names, or Kimi's.
    LatentProjections read_latent() {
        const bool numbered = family_.has(kSquaredReluOnly);
        const std::string into = block_ + (numbered ? "fc1_latent_proj.weight" : "routed_expert_down_proj.weight");
        const std::string out_of = block_ + (numbered ? "fc2_latent_proj.weight" : "routed_expert_up_proj.weight");
        LatentProjections latent{matrices_.read(into, 0, config_.expert_width, config_.hidden),
                                 matrices_.read(out_of, 0, config_.hidden, config_.expert_width)};
        if (config_.has_latent_norm)
            latent.norm = read_norm(block_ + "routed_expert_norm.weight", config_.expert_width);
        return latent;
    }

    void read_branch(LayerWeights& layer) {
        layer.input_norm = read_norm(block_ + "pre_feedforward_layernorm_2.weight", config_.hidden);
        layer.router = with_column_scales(layer.router,
                                          matrices_.floats(block_ + "router.scale", {config_.hidden}, true), keeper_);
        layer.routing_scales =
            keeper_.keep(matrices_.floats(block_ + "router.per_expert_scale", {config_.experts}, true));
    }

    const Config& config_;
    const Family& family_;
    const TensorNames& names_;
    std::string prefix_;
    std::string block_;
    int number_;
    Keeper keeper_;
    MatrixReader matrices_;
    ExpertReader experts_;
};

/// The router's name tells which of a family's sets of names a folder has. Then its bias's does, then the shared
/// expert's.
const TensorNames* names_in_use(const Family& family, const Tensors& tensors) {
    const auto has = [&](const auto&... parts) {
        const std::string mark = concat(".", parts...);
        return std::ranges::any_of(tensors, [&](const auto& named) { return named.first.ends_with(mark); });
    };
    const TensorNames* best = family.names;
    std::array<bool, 3> most{};
    for (const TensorNames* names = best; names != nullptr; names = names->other) {
        const std::array found = {has(names->block, names->router, ".weight"), has(names->block, names->selection_bias),
                                  names->shared != nullptr && has(names->shared, "down_proj.weight")};
        if (found > most) best = names, most = found;
    }
    return best;
}

/// Text models, multimodal ones and bare backbones put these before their layers, and some tools repeat one.
std::set<std::string> layer_prefixes(const Tensors& tensors) {
    constexpr std::string_view kWrappers[] = {"model.", "language_model.", "backbone.", "thinker."};
    std::set<std::string> prefixes;
    for (const auto& [name, tensor] : tensors) {
        std::string_view rest = name;
        for (size_t before = 0; std::exchange(before, rest.size()) != rest.size();) {
            for (const std::string_view wrapper : kWrappers)
                rest.remove_prefix(rest.starts_with(wrapper) ? wrapper.size() : 0);
        }
        if (rest.starts_with("layers.")) prefixes.insert(name.substr(0, name.size() - rest.size() + 7));
    }
    return prefixes;
}

class Layers : public LayerSource {
  public:
    Layers(const std::filesystem::path& folder, Scope wanted) : config_(folder, wanted) {
        scope = wanted;
        family = config_.family;
        architecture = config_.type;
        tensors_ = open_shards(folder, config_.weights_file, files);
        for (const auto& [name, tensor] : tensors_) {
            if (name.find(".numa.") == name.npos) continue;
            tensor.refuse("is from ktransformers' conversion for AMX, whose layout is its own; ",
                          "open the checkpoint that it was made from, which moeq needs no conversion of");
        }
        check_rotated_names();
        names_ = *names_in_use(*family, tensors_);
        for (const std::string& candidate : layer_prefixes(tensors_)) {
            if (numbers.empty()) find_layers(candidate);
        }
        if (family == &kUnknownFamily) return;
        if (numbers.empty())
            fail(Status::bad_file, printable(folder.native()), ": has no expert tensors of ", family->name);
        check_layer_count(folder);
    }

    LayerWeights read(int number, Depth depth) const override {
        try {
            return LayerReader(tensors_, config_, names_, concat(prefix, number, "."), number, Keeper(*this, depth))
                .read(scope);
        } catch (const Error& error) {
            // Such a family may mean something else by the same names.
            if (family == &kUnknownFamily && error.status() == Status::bad_file)
                fail(Status::unsupported, error.what());
            throw;
        }
    }

    std::vector<std::string> tensor_names() const override {
        std::vector<std::string> names;
        for (const auto& [name, tensor] : tensors_) {
            if (!tensor.absent()) names.push_back(name);
        }
        return names;
    }

    const MappedFile* file_of(const std::string& name) const override {
        const auto entry = tensors_.find(name);
        return entry != tensors_.end() && !entry->second.absent() ? entry->second.file : nullptr;
    }

    std::optional<Weights> tensor(const std::string& name) const override {
        const Keeper keeper(*this, Depth::whole);
        MatrixReader matrices(tensors_, config_, keeper);
        if (auto saved = matrices.read_saved(name)) return saved;
        if (!matrices.has_part_of(name)) return std::nullopt;
        return matrices.read_alone(name);
    }

  private:
    void check_rotated_names() const {
        const Keeper keeper(*this, Depth::headers);
        const MatrixReader matrices(tensors_, config_, keeper);
        config_.rotation.check_names([&](std::string name) {
            if (const Tensor* codes = matrices.codes_of(name)) return codes->shape.size() >= 2;
            const size_t experts = name.find(".experts.");
            if (experts == name.npos || !name.ends_with(".weight")) return false;
            return matrices.has_part_of(name.substr(0, name.size() - 7)) ||
                   matrices.has_part_of(name.insert(experts + 9, "0."));
        });
    }

    /// Whether a tensor is of a layer's experts or router. `rest` follows the layer's number.
    bool marks_layer(std::string_view rest) {
        if (family == &kUnknownFamily && !found_block_) {
            const size_t end = std::min(rest.find(".experts."), rest.find(".switch_mlp."));
            if (end == rest.npos) return false;
            names_.block = found_block_.emplace(rest.substr(1, end)).c_str();
        }
        if (!rest.starts_with('.') || !rest.substr(1).starts_with(names_.block)) return false;
        rest.remove_prefix(1 + std::strlen(names_.block));
        return rest.starts_with("experts.") || rest.starts_with("switch_mlp.") ||
               (family != &kUnknownFamily && rest.starts_with(concat(names_.router, ".")));
    }

    /// Layers past the count predict further tokens, and are no part of the model's own pass.
    void find_layers(const std::string& start) {
        std::set<int> found;
        for (auto at = tensors_.lower_bound(start); at != tensors_.end() && at->first.starts_with(start); ++at) {
            const std::string& name = at->first;
            int number = -1;
            const std::string_view rest(
                std::from_chars(name.data() + start.size(), name.data() + name.size(), number).ptr);
            if (number >= 0 && number < std::ssize(config_.layers) && !found.contains(number) && marks_layer(rest))
                found.insert(number);
        }
        numbers.assign(found.begin(), found.end());
        prefix = start;
    }

    /// A layer has experts, or is dense by the config or by its own tensors. Otherwise a shard is missing.
    void check_layer_count(const std::filesystem::path& folder) const {
        constexpr const char* kDense[] = {"mlp.down_proj.", "feed_forward.down_proj.", "feed_forward.w2.",
                                          "mixer.down_proj.", "ffn.w2."};
        for (int number = 0; number < std::ssize(config_.layers); ++number) {
            const auto has = [&](const char* module) {
                const std::string start = concat(prefix, number, ".", module);
                const auto next = tensors_.lower_bound(start);
                return next != tensors_.end() && next->first.starts_with(start);
            };
            if (config_.layers[number] == LayerKind::dense || std::ranges::binary_search(numbers, number) ||
                (!family->has(kBranch) && std::ranges::any_of(kDense, has))) {
                continue;
            }
            fail(Status::bad_file, printable(folder.native()), ": lacks layer ", number, " of the config's ",
                 config_.layers.size(), ": it has no tensor ",
                 quote(concat(prefix, number, ".", names_.block, names_.router, ".weight")),
                 ", so a shard may be missing");
        }
    }

    Config config_;
    Tensors tensors_;
    TensorNames names_ = kPlainNames;
    /// Of an unknown family.
    std::optional<std::string> found_block_;
};

}  // namespace

std::unique_ptr<LayerSource> open_folder(const std::filesystem::path& folder, Scope scope) {
    return std::make_unique<Layers>(folder, scope);
}

}  // namespace moeq::hf
