#include "checkpoint/hf_config.hpp"

#include <algorithm>

#include "checkpoint/json.hpp"
#include "checkpoint/limits.hpp"
#include "support/names.hpp"

namespace moeq::hf {
namespace {

/// A JSON object whose errors name the file and the key. A null counts as absent.
class Section {
  public:
    Section(const MappedFile& file, const Json& object) : file_(&file), object_(&object) {}

    const Json* find(const char* key) const {
        const auto found = object_->find(key);
        return found == object_->end() || found->is_null() ? nullptr : &*found;
    }
    std::optional<Section> section(const char* key) const {
        const Json* value = checked(key, &Json::is_object, "an object");
        return value != nullptr ? std::optional(Section(*file_, *value)) : std::nullopt;
    }
    std::optional<std::string> text(const char* key) const {
        return get<std::string>(key, &Json::is_string, "a string");
    }
    std::optional<bool> flag(const char* key) const { return get<bool>(key, &Json::is_boolean, "true or false"); }
    std::optional<float> real(const char* key) const { return get<float>(key, &Json::is_number, "a number"); }
    std::optional<int64_t> integer(const char* key) const {
        return get<int64_t>(key, &Json::is_number_integer, "an integer");
    }

    /// The first of the keys that is there.
    int count(std::initializer_list<const char*> keys, int64_t most) const {
        for (const char* key : keys) {
            const std::optional<int64_t> value = integer(key);
            if (!value) continue;
            if (*value < 1 || *value > most) file_->reject(key, " is ", *value, ", and must be from 1 to ", most);
            return static_cast<int>(*value);
        }
        file_->reject("has no ", *keys.begin());
    }
    std::optional<BlockShape> block(const char* key) const {
        const Json* sides = find(key);
        if (sides == nullptr) return std::nullopt;
        const auto is_side = [](const Json& side) {
            return side.is_number_integer() && side >= 1 && side <= INT32_MAX;
        };
        if (!sides->is_array() || sides->size() != 2 || !is_side(sides->at(0)) || !is_side(sides->at(1))) {
            file_->reject(key, " must be two positive integers");
        }
        return BlockShape{sides->at(0), sides->at(1)};
    }
    std::vector<Section> members() const {
        std::vector<Section> all;
        for (const Json& member : *object_) all.emplace_back(*file_, member);
        return all;
    }
    const MappedFile& file() const { return *file_; }

  private:
    using Test = bool (Json::*)() const;

    const Json* checked(const char* key, Test test, const char* kind) const {
        const Json* value = find(key);
        if (value != nullptr && !(value->*test)()) file_->reject(key, " must be ", kind, ", not ", value->type_name());
        return value;
    }
    template <class T>
    std::optional<T> get(const char* key, Test test, const char* kind) const {
        const Json* value = checked(key, test, kind);
        return value != nullptr ? std::optional(value->get<T>()) : std::nullopt;
    }

    const MappedFile* file_;
    const Json* object_;
};

template <class Entries>
const auto& known(const Section& section, const Entries& entries, const char* key, const std::string& name) {
    for (const auto& entry : entries) {
        if (name == entry.name) return entry;
    }
    section.file().refuse(key, " ", quote(name), " is not one of ", list_names(entries));
}

RouterConfig read_routing(const Section& model, const Family& family, int64_t experts) {
    RouterConfig routing{
        .top_k = model.count({"num_experts_per_tok", "experts_per_token"}, std::min<int64_t>(experts, kMaxTopK)),
        .scoring = family.scoring,
        .normalize = normalizes(family.norm, model.flag("norm_topk_prob"))};
    if (const auto name = model.text("scoring_func")) {
        constexpr Named<Scoring> kScorings[] = {
            {"softmax", Scoring::softmax}, {"sigmoid", Scoring::sigmoid}, {"sqrtsoftplus", Scoring::sqrt_softplus}};
        routing.scoring = known(model, kScorings, "scoring_func", *name).value;
    }
    if (family.has(kScaled)) {
        const std::optional<float> scale = model.real("routed_scaling_factor");
        if (!scale) model.file().reject("has no routed_scaling_factor");
        routing.scale = *scale;
    }
    bool grouped = family.has(kGrouped);
    if (family.has(kGroupedByMethod)) {
        constexpr Named<bool> kMethods[] = {{"greedy", false}, {"group_limited_greedy", true}};
        grouped = known(model, kMethods, "topk_method", model.text("topk_method").value_or("greedy")).value;
        routing.group_scoring = GroupScoring::max;
        if (model.flag("norm_topk_prob") == true) {
            model.file().refuse("sets norm_topk_prob, which transformers and ", family.name,
                                "'s own code read differently");
        }
    }
    if (grouped) {
        routing.groups = model.count({"n_group"}, experts);
        routing.top_groups = model.count({"topk_group"}, routing.groups);
    }
    return routing;
}

Activation read_activation(const Section& model, const Family& family) {
    if (family.has(kOpenAiSwiglu)) {
        Activation activation = Activation::named("swiglu_oai");
        activation.alpha = model.real("swiglu_alpha").value_or(activation.alpha);
        return with_limit(activation, family, model.real("swiglu_limit").value_or(0));
    }
    using enum Activation::Kind;
    constexpr Named<Activation::Kind> kKinds[] = {
        {"silu", silu}, {"swish", silu}, {"gelu", gelu}, {"gelu_new", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
        {"relu", relu}, {"relu2", relu2}};
    const bool gated = !family.has(kSquaredReluOnly);
    const char* key = gated ? "hidden_act" : "mlp_hidden_act";
    const Activation plain{.kind = known(model, kKinds, key, model.text(key).value_or(gated ? "silu" : "relu2")).value};
    constexpr float kDeepSeekV4Limit = 10;
    return family.has(kClampsGate) ? with_limit(plain, family, model.real("swiglu_limit").value_or(kDeepSeekV4Limit))
                                   : plain;
}

Quantization read_quantization(const Section& section) {
    Quantization found;
    for (const char letter : section.text("quant_method").value_or("")) found.method += lower_case(letter);
    found.fp8_block = section.block("weight_block_size").value_or(found.fp8_block);
    found.group_size = section.integer("group_size").value_or(0);
    if (found.method == "gptq" || found.method == "awq") {
        const bool gptq = found.method == "gptq";
        const std::string packing =
            gptq ? section.text("checkpoint_format").value_or(section.text("format").value_or("gptq"))
                 : section.text("version").value_or(section.text("format").value_or("gemm"));
        found.zeros_less_one = same_name(packing, "gptq");
        if (!(gptq ? found.zeros_less_one || same_name(packing, "gptq_v2") : same_name(packing, "gemm"))) {
            found.objection = "is packed as " + quote(packing);
        }
        if (const int64_t bits = section.integer("bits").value_or(4); bits != 4)
            found.objection = concat("has ", bits, " bits");
    }
    // compressed-tensors
    if (const auto groups = section.section("config_groups")) {
        for (const Section& group : groups->members()) {
            const auto weights = group.section("weights");
            if (!weights) continue;
            found.fp8_block = weights->block("block_structure").value_or(found.fp8_block);
            found.group_size = weights->integer("group_size").value_or(found.group_size);
        }
    }
    if (const auto transforms = section.section("transform_config"); transforms && !transforms->members().empty()) {
        section.file().refuse("has a transform_config: its weights are rotated, and moeq cannot undo that");
    }
    return found;
}

MappedFile open_config(const std::filesystem::path& folder) {
    std::error_code unreadable;
    if (!exists(symlink_status(folder / "config.json", unreadable))) {
        fail(Status::bad_file, printable(folder.native()),
             ": is a folder with no config.json; for GGUF, name the file");
    }
    return MappedFile(folder / "config.json");
}

}  // namespace

Config::Config(const std::filesystem::path& folder) : file(open_config(folder)) {
    const Json whole = parse_config(file);
    const Section outer(file, whole);
    const Section model = outer.section("text_config").value_or(outer);

    std::string type = model.text("model_type").value_or(outer.text("model_type").value_or(""));
    if (type.empty()) file.reject("has no model_type");
    if (type.ends_with("_text")) type.resize(type.size() - 5);
    family = &known(model, kHuggingFaceFamilies, "model_type", type);
    if (model.integer("moe_latent_size") > 0)
        file.refuse("has a moe_latent_size, and moeq does not run latent experts");

    // Nemotron-H lists its layers instead.
    layers = model.find("layers_block_type") != nullptr ? limits::kLayers
                                                        : model.count({"num_hidden_layers"}, limits::kLayers);
    hidden = model.count({"hidden_size"}, INT32_MAX);
    experts = model.count({"num_experts", "n_routed_experts", "num_local_experts"}, INT32_MAX);
    routing = read_routing(model, *family, experts);
    activation = read_activation(model, *family);
    for (const char* key : {"n_shared_experts", "shared_expert_intermediate_size", "shared_intermediate_size"}) {
        has_shared_expert |= family->names->shared != nullptr && model.integer(key) > 0;
    }
    for (const Section& holder : {outer, model}) {
        if (const auto section = holder.section("quantization_config")) quantization = read_quantization(*section);
    }
}

}  // namespace moeq::hf
