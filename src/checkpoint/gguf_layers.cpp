#include "checkpoint/gguf_layers.hpp"

#include <charconv>

#include "checkpoint/gguf_tensors.hpp"
#include "checkpoint/gguf_types.hpp"
#include "checkpoint/limits.hpp"
#include "moe/arguments.hpp"
#include "support/names.hpp"

namespace moeq::gguf {
namespace {

std::string block_prefix(int64_t number) { return concat("blk.", number, "."); }

}  // namespace

/// Collects the tensors of one block.
class Layers::Reader {
  public:
    Reader(const Layers& layers, int number, Depth depth)
        : layers_(layers),
          family_(*layers.family),
          number_(number),
          keeper_(layers, depth),
          tensors_(layers.model_, layers.rotation_, block_prefix(number), keeper_) {}

    LayerWeights read() {
        LayerWeights layer{.routing = layers_.routing_, .owner = keeper_.owner()};
        read_experts(layer);
        if (layers_.scope == Scope::experts) {
            tensors_.refuse_leftovers("ffn_", "layer", [](std::string_view name) {
                return name.find("_exps.") == name.npos || name.ends_with("_norm_exps.weight");
            });
            return layer;
        }
        layer.router = tensors_.take("ffn_gate_inp.weight", {1, layers_.experts_, layers_.hidden_});
        layer.router_bias =
            keeper_.keep(tensors_.floats("ffn_gate_inp.bias", {1, 1, layers_.experts_}, family_.has(kBiased)));
        read_routing(layer);
        if (has_shared()) layer.shared = read_shared();
        if (latent_size() > 0) layer.latent = read_latent();
        // The file does not give it, and Phi's releases all have this one.
        if (family_.has(kSparseMixer)) layer.mixer_jitter = 0.01F;
        if (family_.has(kBranch)) {
            layer.input_norm = read_norm("pre_ffw_norm_2.weight", layers_.hidden_);
            layer.router = with_column_scales(
                layer.router, tensors_.floats("ffn_gate_inp.scale", {1, 1, layers_.hidden_}, true), keeper_);
        }
        for (const char* start : {"exp_", "ffn_"})
            tensors_.refuse_leftovers(start, "layer", [&](std::string_view name) { return is_outside_layer(name); });
        return layer;
    }

  private:
    bool has(const std::string& name) const { return tensors_.has(name); }
    bool gated() const {
        return &family_ == &kUnknownFamily ? has("ffn_gate_exps.weight") : !family_.has(kSquaredReluOnly);
    }
    int64_t setting(const char* name) const { return layers_.first().integer(layers_.key(name)).value_or(0); }
    float required_real(const char* name) const {
        const std::optional<double> value = layers_.first().real(layers_.key(name));
        if (!value) layers_.files[0].reject("has no ", layers_.key(name));
        return static_cast<float>(*value);
    }
    int64_t latent_size() const { return std::max(setting("moe_latent_size"), setting("expert_latent_length")); }

    bool is_outside_layer(std::string_view name) const {
        const auto is = [&](const char* module) { return name.find(module) != name.npos; };
        return is(".ffn_norm.") || is(".ffn_res_score.") ||
               (family_.has(kBranch) && (is(".ffn_gate.") || is(".ffn_up.") || is(".ffn_down.")));
    }

    void read_experts(LayerWeights& layer) {
        const int64_t experts = layers_.experts_, own_width = latent_size() > 0 ? latent_size() : layers_.hidden_;
        layer.down = take_bank("ffn_down", {experts, &family_ == &kUnknownFamily ? kAny : own_width, kAny});
        const int64_t width = layer.down.shape.rows, inner = layer.down.shape.cols;
        if (has("ffn_gate_up_exps.weight")) {
            const Weights both = take_bank("ffn_gate_up", {experts, 2 * inner, width});
            layer.gate = half_of(both, 0, false);
            layer.up = half_of(both, 1, false);
        } else {
            if (gated()) layer.gate = take_bank("ffn_gate", {experts, inner, width});
            layer.up = take_bank("ffn_up", {experts, inner, width});
        }
        const auto bias = [&](const char* name, int64_t rows) {
            return keeper_.keep(tensors_.floats(name, {1, experts, rows}, family_.has(kBiased)));
        };
        layer.experts = {.activation = activation({"swiglu_clamp_exp"}),
                         .gate_bias = bias("ffn_gate_exps.bias", inner),
                         .up_bias = bias("ffn_up_exps.bias", inner),
                         .down_bias = bias("ffn_down_exps.bias", width),
                         .weight_before_expert = family_.has(kWeightBefore)};
        if (family_.has(kBranch)) move_scales_to_router(layer);
    }

    /// llama.cpp stores the router's scale for each expert as that of down, and in NVFP4 multiplies it with down's own.
    void move_scales_to_router(LayerWeights& layer) {
        tensors_.find("ffn_down_exps.scale");
        if (layer.down.format != Format("nvfp4")) {
            layer.routing_scales = std::exchange(layer.down.expert_scales, {});
        } else if (layers_.scope == Scope::experts) {
            layers_.files[0].refuse("has the router's scales in its NVFP4 experts, so they cannot run apart");
        }
    }

    RmsNorm read_norm(const char* name, int64_t cols) {
        return {keeper_.keep_decoded(tensors_.take(name, {1, 1, cols})),
                required_real("attention.layer_norm_rms_epsilon")};
    }

    LatentProjections read_latent() {
        const std::string stem = has("ffn_routed_down.weight") ? "ffn_routed_" : "ffn_latent_";
        LatentProjections latent{tensors_.take_scaled(stem + "down", {1, latent_size(), layers_.hidden_}),
                                 tensors_.take_scaled(stem + "up", {1, layers_.hidden_, latent_size()})};
        if (has("ffn_routed_norm.weight")) latent.norm = read_norm("ffn_routed_norm.weight", latent_size());
        return latent;
    }

    /// With the first of these limits that the file has.
    Activation activation(std::initializer_list<const char*> limits) const {
        if (family_.has(kSitu))
            return situ(required_real("activation.situ_beta"), required_real("activation.situ_linear_beta"));
        if (family_.has(kBranch)) return Activation::named("gelu_tanh");
        const Activation plain = Activation::named(family_.has(kOpenAiSwiglu)      ? "swiglu_oai"
                                                   : family_.has(kSquaredReluOnly) ? "relu2"
                                                                                   : "silu");
        for (const char* name : limits) {
            const std::optional<double> limit = layers_.first().real(layers_.key(name), number_);
            if (limit) return with_limit(plain, family_, static_cast<float>(*limit));
        }
        return plain;
    }

    void read_routing(LayerWeights& layer) {
        const bool hashed = has("ffn_gate_tid2eid.weight") || number_ < setting("hash_layer_count");
        // Of the models that share DeepSeek's architectures, those with a sigmoid have the bias.
        const bool needed = family_.has(kSelectionBias) || (std::string_view(family_.name).starts_with("deepseek") &&
                                                            layer.routing.scoring == Scoring::sigmoid);
        const char* bias = "exp_probs_b.bias";
        for (const char* other : {"exp_probs_b.weight", "exp_probs_b"}) bias = has(other) ? other : bias;
        layer.routing.bias = tensors_.floats(bias, {1, 1, layers_.experts_}, needed && !hashed);
        if (!hashed) return;
        const auto [file, table] = tensors_.find("ffn_gate_tid2eid.weight");
        const Type* type = find_type(table->type);
        if (type == nullptr || std::string_view(type->name) != "i32" || table->dims[0] != layer.routing.top_k ||
            table->data.empty()) {
            file->mapping().reject("tensor ", quote(table->name), " must have ", layer.routing.top_k,
                                   " i32 for each token");
        }
        layer.token_experts = {table->data.data(), DType::i32, table->dims[1], table->dims[0]};
    }

    bool has_shared() const {
        const bool has_width = family_.has(kGatedShared) && setting("expert_shared_feed_forward_length") > 0;
        return has("ffn_down_shexp.weight") || (has("ffn_up_shexp.weight") && has("ffn_gate_shexp.weight")) ||
               setting("expert_shared_count") > 0 || has_width || family_.has(kShared);
    }

    SharedExpert read_shared() {
        const int64_t hidden = layers_.hidden_;
        SharedExpert shared{.down = tensors_.take_scaled("ffn_down_shexp", {1, hidden, kAny})};
        shared.up = tensors_.take_scaled("ffn_up_shexp", {1, shared.down.shape.cols, hidden});
        if (gated()) shared.gate = tensors_.take_scaled("ffn_gate_shexp", shared.up.shape);
        if (family_.has(kGatedShared) || has("ffn_gate_inp_shexp.weight"))
            shared.output_gate = tensors_.take("ffn_gate_inp_shexp.weight", {1, 1, hidden});
        shared.activation = family_.has(kClampsGate) ? activation({"swiglu_clamp_shexp", "swiglu_clamp_exp"})
                                                     : activation({"swiglu_clamp_shexp"});
        return shared;
    }

    /// One tensor for all experts or, in the first Mixtral files, one for each.
    Weights take_bank(const std::string& stem, const Shape& wanted) {
        if (!has(stem + ".0.weight") && !has(stem + ".1.weight")) return tensors_.take_scaled(stem + "_exps", wanted);
        Weights bank = tensors_.take(stem + ".0.weight", {1, wanted.rows, wanted.cols});
        for (int64_t e = 0; e < wanted.experts; ++e) {
            const std::string name = concat(stem, ".", e, ".weight");
            const Weights one = tensors_.take(name, bank.shape);
            if (one.hadamard_block != bank.hadamard_block)
                layers_.files[0].refuse("rotates only some of a layer's experts");
            if (one.format != bank.format) {
                layers_.first().mapping().refuse("tensor ", quote(block_prefix(number_) + name), " is ",
                                                 one.format.name(), ", and the first expert's is ", bank.format.name());
            }
            bank.expert_data.push_back(one.data);
        }
        bank.shape.experts = wanted.experts;
        bank.data = {};
        return bank;
    }

    const Layers& layers_;
    const Family& family_;
    int number_;
    Keeper keeper_;
    TensorReader tensors_;
};

Layers::Layers(const std::filesystem::path& any_shard, Extent extent, Scope wanted)
    : model_(any_shard, extent), rotation_(first()) {
    for (const File& shard : model_.shards()) files.push_back(shard.mapping());
    scope = wanted;
    prefix = "blk.";
    architecture = first().string("general.architecture").value_or("");
    if (architecture.empty()) files[0].reject("has no general.architecture");
    family = &find_family(kGgufFamilies, architecture, scope, files[0], "architecture");
    if (extent == Extent::whole)
        rotation_.check_names([&](const std::string& name) { return model_.tensors().contains(name); });
    for (const File& shard : model_.shards()) {
        for (const auto& entry : shard.metadata()) check_gguf_key(shard.mapping(), entry.first);
    }
    if (first().integer(key("expert_count")).value_or(0) == 0)
        files[0].reject("is a dense model: it has no expert_count");
    hidden_ = count("embedding_length", INT32_MAX);
    experts_ = count("expert_count", INT32_MAX);

    const int64_t all_blocks = count("block_count", limits::kLayers);
    // The last blocks may predict further tokens, and are no part of the model's own pass.
    int64_t blocks =
        all_blocks - std::clamp<int64_t>(first().integer(key("nextn_predict_layers")).value_or(0), 0, all_blocks);
    // Some files of DeepSeek-V4 keep that key, and neither hold nor count such a block.
    if (architecture == "deepseek4" &&
        !model_.tensors().contains(block_prefix(static_cast<int>(blocks)) + "nextn.eh_proj.weight")) {
        blocks = all_blocks;
    }
    for (int number = 0; number < blocks; ++number) {
        const auto has = [&](const char* name) { return model_.tensors().contains(block_prefix(number) + name); };
        if (has("ffn_gate_inp.weight") || has("ffn_down_exps.weight") || has("ffn_up_exps.weight"))
            numbers.push_back(number);
    }
    for (const auto& [name, located] : model_.tensors()) {
        int64_t number = 0;
        if (name.starts_with("blk.")) std::from_chars(name.data() + 4, name.data() + name.size(), number);
        if (number >= all_blocks)
            located.file->mapping().reject("tensor ", quote(name), " is past block_count, ", all_blocks);
    }
    if (numbers.empty()) files[0].reject("has no expert tensors");
    check_no_block_is_missing(blocks);
    routing_.top_k = static_cast<int>(
        std::clamp<int64_t>(first().integer_for(key("expert_used_count"), numbers[0]).value_or(0), 0, kMaxTopK));
    if (scope == Scope::layers) read_routing(blocks);
}

/// A file that was cut down to some experts has no norm before attention, and may hold any of the blocks.
void Layers::check_no_block_is_missing(int64_t blocks) const {
    const auto has_any = [&](const std::string& start) {
        const auto next = model_.tensors().lower_bound(start);
        return next != model_.tensors().end() && next->first.starts_with(start);
    };
    if (!has_any(block_prefix(numbers[0]) + "attn_norm.")) return;
    for (int64_t number = 0; number < blocks; ++number) {
        // Nemotron-H has blocks with no feed-forward part.
        const std::string start =
            block_prefix(number) + (family->has(kSquaredReluOnly) || family == &kUnknownFamily ? "" : "ffn_down");
        if (!has_any(start) && !std::ranges::binary_search(numbers, number))
            files[0].reject("lacks block ", number, " of ", blocks, ": it has no tensor ", quote(start + "*"));
    }
}

int64_t Layers::count(const char* name, int64_t most) const {
    const std::optional<int64_t> value = first().integer(key(name));
    if (!value) files[0].reject("has no ", key(name));
    if (*value < 1 || *value > most) files[0].reject(key(name), " is ", *value, ", and must be from 1 to ", most);
    return *value;
}

void Layers::read_routing(int64_t blocks) {
    routing_.top_k = static_cast<int>(count("expert_used_count", std::min<int64_t>(experts_, kMaxTopK)));
    routing_.normalize = normalizes(family->norm, first().integer(key("expert_weights_norm")).value_or(0) != 0);
    const double scale = first().real(key("expert_weights_scale")).value_or(0);
    routing_.scale = scale != 0 ? static_cast<float>(scale) : 1;

    // The first files of GLM-4.7-Flash have no gating key, and llama.cpp knows them by their depth.
    const bool glm_flash = std::string_view(family->name) == "deepseek2" && (blocks == 47 || blocks == 48) &&
                           model_.tensors().contains(block_prefix(numbers[0]) + "exp_probs_b.bias");
    const int64_t gating = first().integer(key("expert_gating_func")).value_or(0);
    const Scoring scorings[] = {glm_flash ? Scoring::sigmoid : family->scoring, Scoring::softmax, Scoring::sigmoid,
                                Scoring::softmax, Scoring::sqrt_softplus};
    if (gating < 0 || gating >= std::ssize(scorings))
        files[0].refuse(key("expert_gating_func"), " ", gating, " is unknown");
    routing_.scoring = scorings[gating];
    routing_.normalize |= gating == 3;  // a softmax over the chosen logits

    if (first().integer(key("expert_group_count")) > 1) {
        routing_.groups = static_cast<int>(count("expert_group_count", experts_));
        routing_.top_groups = static_cast<int>(count("expert_group_used_count", routing_.groups));
        // The file does not say how groups rank. DeepSeek-V2's own code goes by their best.
        const bool is_v2 = routing_.scoring == Scoring::softmax && architecture == "deepseek2";
        routing_.group_scoring = is_v2 ? GroupScoring::max : GroupScoring::top2_sum;
    }
}

LayerWeights Layers::read(int number, Depth depth) const { return Reader(*this, number, depth).read(); }

std::vector<std::string> Layers::tensor_names() const {
    std::vector<std::string> names;
    for (const auto& entry : model_.tensors()) names.emplace_back(entry.first);
    return names;
}

std::optional<Weights> Layers::tensor(const std::string& name) const {
    const Keeper keeper(*this, Depth::whole);
    TensorReader reader(model_, rotation_, "", keeper);
    return reader.has(name) ? std::optional(reader.take_alone(name)) : std::nullopt;
}

const MappedFile* Layers::file_of(const std::string& name) const {
    const auto entry = model_.tensors().find(name);
    return entry != model_.tensors().end() ? &entry->second.file->mapping() : nullptr;
}

}  // namespace moeq::gguf
