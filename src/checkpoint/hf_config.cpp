#include "checkpoint/hf_config.hpp"

#include <algorithm>

#include "checkpoint/json_section.hpp"
#include "checkpoint/limits.hpp"
#include "support/names.hpp"

namespace moeq::hf {
namespace {

const char* top_k_key(const Section& model) {
    return model.first_of({"num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts",
                           "moe_top_k", "moe_topk", "moe_k"});
}

RouterConfig read_routing(const Section& model, const Family& family, int64_t experts) {
    RouterConfig routing{
        .top_k = model.count({top_k_key(model)}, std::min<int64_t>(experts, kMaxTopK)),
        .scoring = family.scoring,
        .normalize = normalizes(family.norm, model.flag(model.first_of({"norm_topk_prob", "moe_renormalize"})))};
    const char* scoring_key = model.first_of(
        {"scoring_func", "moe_router_activation_func", "moe_router_activation", "moe_router_score_func"});
    if (const auto name = model.text(scoring_key)) {
        constexpr Named<Scoring> kScorings[] = {
            {"softmax", Scoring::softmax}, {"sigmoid", Scoring::sigmoid}, {"sqrtsoftplus", Scoring::sqrt_softplus}};
        routing.scoring = model.known(kScorings, scoring_key, *name).value;
    }
    if (family.has(kScaled) || family.has(kMayScale)) {
        const std::optional<float> scale =
            model.real(model.first_of({"routed_scaling_factor", "moe_routed_scaling_factor",
                                       "moe_router_scaling_factor", "router_scaling_factor"}));
        if (!scale && family.has(kScaled)) model.file().reject("has no routed_scaling_factor");
        routing.scale = scale.value_or(1);
    }
    const std::pair<const char*, Json> usual[] = {
        {"gate_temp", 1},           {"moe_router_logit_softcapping", 0}, {"moe_apply_router_weight_on_input", false},
        {"use_expert_bias", true},  {"norm_expert_weight", true},        {"route_norm", true},
        {"moe_gate_act", "softmax"}};
    for (const auto& [key, value] : usual) {
        const Json* given = model.find(key);
        if (given != nullptr && *given != value)
            model.file().refuse(key, " is not ", value.dump(), ", as moeq's router needs");
    }
    bool grouped = family.has(kGrouped);
    if (family.has(kGroupedByMethod)) {
        constexpr Named<bool> kMethods[] = {{"greedy", false}, {"group_limited_greedy", true}};
        grouped = model.known(kMethods, "topk_method", model.text("topk_method").value_or("greedy")).value;
        routing.group_scoring = GroupScoring::max;
        if (model.flag("norm_topk_prob") == true) {
            model.file().refuse("sets norm_topk_prob, which transformers and ", family.name,
                                "'s own code read differently");
        }
    }
    if (grouped) {
        routing.groups = model.count({"n_group", "num_expert_group"}, experts);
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
    if (const auto beta = model.real("activation_situ_beta"); beta && model.text("hidden_act") == "situ")
        return situ(*beta, model.real("activation_situ_linear_beta").value_or(0));
    using enum Activation::Kind;
    constexpr Named<Activation::Kind> kKinds[] = {
        {"silu", silu}, {"swish", silu}, {"gelu", gelu}, {"gelu_new", gelu_tanh}, {"gelu_pytorch_tanh", gelu_tanh},
        {"relu", relu}, {"relu2", relu2}};
    const bool gated = !family.has(kSquaredReluOnly);
    const char* key = gated ? (family.has(kBranch) ? "hidden_activation" : "hidden_act") : "mlp_hidden_act";
    const char* usual = gated ? (family.has(kBranch) ? "gelu_pytorch_tanh" : "silu") : "relu2";
    const Activation plain{.kind = model.known(kKinds, key, model.text(key).value_or(usual)).value};
    constexpr float kUsualLimit = 10;
    return family.has(kClampsGate) ? with_limit(plain, family, model.real("swiglu_limit").value_or(kUsualLimit))
                                   : plain;
}

std::vector<float> read_limits(const Section& model, const char* key, int64_t layers) {
    const Json* listed = model.list(key);
    if (listed == nullptr || listed->empty()) return {};
    std::vector<float> limits;
    for (const Json& limit : *listed) {
        if (limit.is_number() || limit.is_null()) limits.push_back(limit.is_null() ? 0 : limit.get<float>());
    }
    if (limits.size() != listed->size() || std::ssize(limits) < layers)
        model.file().reject(key, " must have a number for each layer");
    return limits;
}

/// Nemotron-H lists its layers in place of a count.
int64_t count_layers(const Section& model) {
    const Json* types = model.list("layers_block_type");
    if (types == nullptr) return model.count({"num_hidden_layers"}, limits::kLayers);
    if (std::ssize(*types) > limits::kLayers) model.file().reject("has over ", limits::kLayers, " layers");
    return std::ssize(*types);
}

std::vector<LayerKind> read_layer_kinds(const Section& model) {
    std::vector<LayerKind> kinds(count_layers(model));
    const int64_t count = std::ssize(kinds);
    const auto mark = [&](LayerKind kind, const auto& is) {
        for (int64_t n = 0; n < count; ++n) kinds[n] = is(n) ? kind : kinds[n];
    };
    const auto numbers_in = [](const Json& list) { return std::set<Json>(list.begin(), list.end()); };
    using enum LayerKind;
    mark(routed_by_token_id, [first = model.integer("num_hash_layers")](int64_t n) { return first > n; });
    mark(dense, [first = model.integer("first_k_dense_replace")](int64_t n) { return first > n; });
    if (const Json* only = model.list("mlp_only_layers"))
        mark(dense, [listed = numbers_in(*only)](int64_t n) { return listed.contains(n); });
    if (const Json* sparse = model.list("moe_layers"))
        mark(dense, [listed = numbers_in(*sparse)](int64_t n) { return !listed.contains(n); });
    for (const char* key : {"decoder_sparse_step", "interleave_moe_layer_step"}) {
        const int64_t step = model.integer(key).value_or(1);
        mark(dense, [&](int64_t n) { return step > 1 && (n + 1) % step != 0; });
    }
    const std::string pattern = model.text("hybrid_override_pattern").value_or("");
    mark(dense, [&](int64_t n) { return n < std::ssize(pattern) && pattern[n] != 'E'; });
    for (const char* key : {"mlp_layer_types", "layers_block_type"}) {
        const Json* types = model.list(key);
        for (int64_t n = 0; types != nullptr && n < std::min(count, std::ssize(*types)); ++n) {
            const Json& type = types->at(n);
            kinds[n] = type == "hash_moe" ? routed_by_token_id : (type == "moe" || type == "sparse" ? unknown : dense);
        }
    }
    return kinds;
}

/// Some quantizers write their settings to a file of their own, with or without a copy in config.json.
void read_side_files(const std::filesystem::path& folder, Quantization& quantization) {
    std::error_code unreadable;
    for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) check_file_name(entry.path());
    for (const char* name :
         {"hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"}) {
        if (!exists(symlink_status(folder / name, unreadable))) continue;
        const MappedFile file(folder / name);
        const Json whole = parse_config(file);
        quantization.read(Section(file, whole));
    }
}

void read_quantization(const Section& holder, Quantization& quantization) {
    for (const char* key : {"quantization", "compression_config", "quantization_config"}) {
        if (const auto section = holder.section(key)) quantization.read(*section);
    }
    holder.for_each_unread([&](const std::string& key, const Json& value) {
        if (value != false && value != 0) check_other_config_key(holder.file(), key);
    });
}

const char* experts_key(const Section& model) {
    return model.first_of({"num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"});
}

void read_layers(const Section& model, Scope scope, Config& config) {
    const Family& family = *config.family;
    config.layers = read_layer_kinds(model);
    config.hidden = model.count({"hidden_size"}, INT32_MAX);
    config.experts = model.count({experts_key(model)}, INT32_MAX);
    const char* width = model.first_of({"moe_latent_size", "routed_expert_hidden_size"});
    config.is_latent = model.integer(width) > 0;
    config.expert_width = config.is_latent ? model.count({width}, INT32_MAX) : config.hidden;
    config.activation = read_activation(model, family);
    config.limits = read_limits(model, "swiglu_limits", std::ssize(config.layers));
    if (scope == Scope::experts) {
        config.routing.top_k = model.count({top_k_key(model)}, kMaxTopK);
        return;
    }
    config.routing = read_routing(model, family, config.experts);
    config.shared_limits = read_limits(model, "swiglu_limits_shared", std::ssize(config.layers));
    for (const char* key : {"n_shared_experts", "num_shared_experts", "moe_num_shared_experts",
                            "shared_expert_intermediate_size", "shared_intermediate_size"}) {
        config.has_shared_expert |= family.names->shared != nullptr && model.integer(key) > 0;
    }
    config.has_shared_expert |= family.has(kShared);
    config.has_latent_norm = config.is_latent && model.flag("latent_moe_use_norm") == true;
    if (config.has_latent_norm || family.has(kBranch)) {
        const std::optional<float> epsilon = model.real("rms_norm_eps");
        if (!epsilon) model.file().reject("has no rms_norm_eps");
        config.norm_epsilon = *epsilon;
    }
    if (family.has(kSparseMixer)) config.mixer_jitter = model.real("router_jitter_noise").value_or(0.01F);
}

/// Its keys may be of any type, and mean anything. The count of layers only leaves out those that predict further
/// tokens.
void read_what_any_family_says(const Section& model, Config& config) {
    const auto number = [&](const char* key, int64_t most, int64_t otherwise) {
        const Json* value = model.find(key);
        return value != nullptr && value->is_number_integer() && *value >= 1 && *value <= most ? value->get<int64_t>()
                                                                                               : otherwise;
    };
    if (number("num_hidden_layers", INT64_MAX, 0) > limits::kLayers)
        model.file().reject("has over ", limits::kLayers, " layers");
    config.layers.assign(number("num_hidden_layers", limits::kLayers, limits::kLayers), LayerKind::dense);
    config.routing.top_k = static_cast<int>(number(top_k_key(model), kMaxTopK, 0));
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

Config::Config(const std::filesystem::path& folder, Scope scope) : file(open_config(folder)), rotation(folder) {
    const Json whole = parse_config(file);
    const Section outer(file, whole);
    const Section holder = outer.section("thinker_config").value_or(outer);
    const Section model = holder.section("text_config").value_or(holder);

    type = model.text("model_type").value_or(outer.text("model_type").value_or(""));
    if (type.empty()) file.reject("has no model_type");
    if (type.ends_with("_text")) type.resize(type.size() - 5);
    family = &find_family(kHuggingFaceFamilies, type, scope, file, "model_type");
    if (family != &kUnknownFamily) {
        read_layers(model, scope, *this);
    } else {
        read_what_any_family_says(model, *this);
    }
    weights_file = outer.text("transformers_weights").value_or("");
    if (weights_file.find_first_of(std::string_view("/\0", 2)) != weights_file.npos)
        file.reject("transformers_weights is ", quote(weights_file), ", and must name a file beside it");
    read_side_files(folder, quantization);
    for (const Section& part : {outer, holder, model}) read_quantization(part, quantization);
}

Activation Config::activation_of(int layer, bool shared) const {
    const std::vector<float>& own = shared ? shared_limits : limits;
    return own.empty() ? activation : with_limit(activation, *family, own[layer]);
}

}  // namespace moeq::hf
