// Quantizers nest their settings in different ways, and mostly give a key one meaning. So one function reads them all.

#include "checkpoint/hf_quantization.hpp"

#include "checkpoint/json_section.hpp"
#include "checkpoint/limits.hpp"

namespace moeq::hf {
namespace {

struct Word {
    const char* name;
};

constexpr Word kMethods[] = {{"fp8"},
                             {"mxfp4"},
                             {"mxfp8"},
                             {"nvfp4"},
                             {"fbgemm_fp8"},
                             {"gptq"},
                             {"awq"},
                             {"quark"},
                             {"auto-round"},
                             {"w8a8_int8"},
                             {"blockwise_int8"},
                             {"moeq"},
                             {"compressed-tensors"},
                             {"compressed_tensors"},
                             {"modelopt"},
                             {"modelopt_fp4"},
                             {"modelopt_fp8"},
                             {"modelopt_mixed"},
                             {"modelopt_mxfp8"}};
constexpr Word kFormats[] = {{"dense"},           {"pack-quantized"},       {"float-quantized"},
                             {"int-quantized"},   {"naive-quantized"},      {"mixed-precision"},
                             {"mxfp8-quantized"}, {"mxfp4-pack-quantized"}, {"nvfp4-pack-quantized"}};
constexpr Word kStrategies[] = {{"tensor"}, {"channel"}, {"group"}, {"tensor_group"}, {"block"}};
constexpr Word kTypes[] = {{"int"}, {"float"}};
/// Quark's algorithms that leave ordinary weights behind.
constexpr Word kAlgorithms[] = {{"smooth"}, {"autosmoothquant"}, {"awq"},      {"gptq"},
                                {"gptaq"},  {"qronos"},          {"autoround"}};

void check_word(const Section& section, const char* key, std::span<const Word> words) {
    if (const auto word = section.text(key)) section.known(words, key, lower_case(*word));
}

/// The keys that have only some values that moeq reads.
void check_words(const Section& section) {
    check_word(section, "strategy", kStrategies);
    check_word(section, "type", kTypes);
    check_word(section, "mode", {{{"affine"}, {"mxfp4"}, {"nvfp4"}, {"mxfp8"}}});
    check_word(section, "pack_dtype", {{{"int32"}}});
    check_word(section, "pack_method", {{{"reorder"}, {"order"}}});  // of Quark's int4, whose tensors are refused
    check_word(section, "weight_format", {{{"real_quantized"}}});
    if (const auto sparsity = section.section("sparsity_config")) check_word(*sparsity, "format", {{{"dense"}}});
    section.for_each_member("algo_config", [](const std::string&, const Section& algorithm) {
        check_word(algorithm, "name", kAlgorithms);
    });
    for (const char* key : {"is_marlin_format", "is_dynamic", "is_scale_quant"}) {
        if (section.flag(key) == true) refuse_key(section.file(), section.path() + key);
    }
}

/// Rotations that are folded into the weights on both sides leave an ordinary model. Others must run with it.
void check_transforms(const Section& section) {
    const std::optional<Section> transforms = section.section("transform_config");
    if (!transforms) return;
    const auto refuse = [&] { refuse_key(section.file(), section.path() + "transform_config"); };
    transforms->for_each_member("config_groups", [&](const std::string&, const Section& group) {
        if (group.list("apply") == nullptr) refuse();
        group.for_each_member("apply", [&](const std::string&, const Section& use) {
            if (use.text("location") != "weight_input" && use.text("location") != "weight_output") refuse();
        });
    });
    transforms->for_each_unread([&](const std::string&, const Json&) { refuse(); });
}

/// What the section leaves out is as in `outer`.
Scheme read_scheme(const Section& section, const Scheme& outer) {
    Scheme scheme = outer;
    for (const char* key : {"bits", "num_bits", "w_bit"}) scheme.bits = section.integer(key).value_or(scheme.bits);
    for (const char* key : {"group_size", "q_group_size"}) {
        // AutoRound gives FP8's block here too.
        const Json* size = section.find(key);
        if (size != nullptr && !size->is_array()) scheme.group_size = section.integer(key).value_or(0);
    }
    for (const char* key : {"weight_block_size", "block_structure", "block_size"}) {
        if (const auto block = section.block(key))
            std::tie(scheme.block_rows, scheme.block_cols) = std::pair(block->rows, block->cols);
    }
    if (const auto has_zeros = section.flag("zero_point")) scheme.symmetric = !*has_zeros;
    for (const char* key : {"sym", "symmetric"}) {
        if (const auto symmetric = section.flag(key)) scheme.symmetric = symmetric;
    }
    scheme.reordered = section.flag("desc_act").value_or(scheme.reordered);
    if (const Json* order = section.find("actorder"))
        scheme.reordered = *order == true || *order == "group" || *order == "dynamic";
    if (section.flag("static_groups") == true || scheme.group_size < 0) scheme.reordered = false;
    return scheme;
}

/// AutoRound writes other quantizers' tensors.
void read_auto_round(const Section& section, Quantization& found) {
    struct Packing {
        const char *name, *method, *packing;
    };
    constexpr Packing kPackings[] = {{"auto_round:auto_gptq", "gptq", "gptq"},
                                     {"auto_round:gptq", "gptq", "gptq"},
                                     {"auto_round", "gptq", "gptq_v2"},
                                     {"auto_round:gptqmodel", "gptq", "gptq_v2"},
                                     {"auto_round:auto_awq", "awq", "gemm"},
                                     {"auto_round:awq", "awq", "gemm"},
                                     {"auto_round:llm_compressor", "compressed-tensors", ""}};
    const char* key = section.first_of({"packing_format", "backend"});  // which its first versions wrote
    const Packing& packing = section.known(kPackings, key, section.text(key).value_or(""));
    found.method = packing.method;
    found.packing = packing.packing;
}

void read_packing(const Section& section, Quantization& found) {
    if (found.method == "auto-round") return read_auto_round(section, found);
    if (found.method == kOwnMethod && section.integer("version") != kOwnVersion) {
        section.file().refuse("was saved by another moeq: this one reads version ", kOwnVersion, " of its folders");
    }
    if (found.method == "gptq" || found.method == "awq")
        section.find("packing_format");  // AutoRound's note beside their own keys
    if (found.method != "gptq" && found.method != "awq") {
        if (!found.method.empty()) check_word(section, "format", kFormats);
        for (const char* key : {"format", "version", "checkpoint_format"}) section.find(key);
        return;
    }
    // The last that is there counts.
    const bool awq = found.method == "awq";
    for (const char* key : {"format", awq ? "checkpoint_format" : "version", awq ? "version" : "checkpoint_format"}) {
        const std::optional<std::string> packing = section.text(key);
        if (packing && (awq || key != std::string_view("version"))) found.packing = lower_case(*packing);
    }
}

/// compressed-tensors' are names, patterns after "re:", or classes of modules.
void read_targets(const Section& group, const Scheme& scheme, Targets& targets) {
    const Json* listed = group.find("targets");
    for (const Json& target : listed != nullptr && listed->is_array() ? *listed : Json::array({"Linear"})) {
        const std::string text = target.is_string() ? target.get<std::string>() : "";
        if (text.starts_with("re:")) {
            targets.patterns[text.substr(3)] = scheme;
        } else if (text.find('.') != text.npos) {
            targets.names[text] = scheme;
        } else if (text == "Linear") {
            targets.others.insert(scheme);
        }
    }
}

/// Returns the section's own scheme.
// NOLINTNEXTLINE(misc-no-recursion): bounded by limits::kJsonDepth
Scheme read_section(const Section& section, const Scheme& outer, Quantization& found) {
    for (const char* key : {"method", "quant_method"}) {
        if (const auto method = section.text(key))
            found.method = section.known(kMethods, key, lower_case(*method)).name;
    }
    read_packing(section, found);
    check_words(section);
    check_transforms(section);
    const Scheme scheme = read_scheme(section, outer);
    if (scheme != Scheme()) found.schemes.insert(scheme);
    if (std::ssize(found.schemes) > limits::kSchemes)
        section.file().reject("has over ", limits::kSchemes, " quantization schemes");

    found.scales_inputs |= section.flag("pre_quant_scale") == true;

    // NOLINTBEGIN(misc-no-recursion)
    for (const char* key : {"quantization", "global_quant_config", "weight", "export"}) {
        if (const auto inner = section.section(key)) read_section(*inner, scheme, found);
    }
    if (const auto weights = section.section("weights"))
        read_targets(section, read_section(*weights, scheme, found), found.targets);
    // These go from a name or a pattern to its scheme. In compressed-tensors `dynamic` is a flag of the search.
    for (const char* key : {"config_groups", "quantized_layers", "layer_quant_config", "layer_type_quant_config"}) {
        section.for_each_member(key, [&](const std::string&, const Section& one) { read_section(one, scheme, found); });
    }
    section.for_each_member("dynamic", [&](const std::string& rule, const Section& one) {
        const Scheme own = read_section(one, scheme, found);
        if (!rule.starts_with("-:")) found.targets.patterns[rule.substr(rule.starts_with("+:") ? 2 : 0)] = own;
    });
    section.for_each_member("extra_config", [&](const std::string& name, const Section& one) {
        const bool is_pattern = name.find_first_of("*+?^$()[]{}|\\") != name.npos;
        (is_pattern ? found.targets.patterns[".*" + name] : found.targets.names[name]) =
            read_section(one, scheme, found);
    });
    // MLX has no quant_method, and its modules are keys beside the others.
    section.for_each_unread([&](const std::string& key, const Json& value) {
        if (!found.method.empty() || scheme.bits == 0 || (key.find('.') == key.npos && key != "lm_head")) return;
        if (value.is_boolean()) section.find(key.c_str());
        if (const auto one = value.is_object() ? section.section(key.c_str()) : std::nullopt)
            found.targets.names[key] = read_section(*one, scheme, found);
    });
    // NOLINTEND(misc-no-recursion)
    section.for_each_unread([&](const std::string& key, const Json& /*value*/) {
        if (!is_harmless_quantization_key(key)) refuse_key(section.file(), section.path() + key);
    });
    return scheme;
}

/// What all the schemes agree on.
template <class T>
std::optional<T> common(const std::vector<Scheme>& schemes, T Scheme::* field) {
    const auto agrees = [&](const Scheme& scheme) { return scheme.*field == schemes[0].*field; };
    return !schemes.empty() && std::ranges::all_of(schemes, agrees) ? std::optional(schemes[0].*field) : std::nullopt;
}

}  // namespace

void Quantization::read(const Section& section) {
    if (const Scheme whole = read_section(section, {}, *this); whole != Scheme()) targets.others.insert(whole);
    for (const Scheme& a : schemes) {
        for (const Scheme& b : schemes)
            goes_by_name_ |= a.allows(b.bits) && (a.symmetric != b.symmetric || a.reordered != b.reordered);
    }
    if (goes_by_name_) compile_patterns(section);
}

void Quantization::compile_patterns(const Section& section) {
#ifdef __GLIBCXX__
    constexpr auto kBounded = std::regex_constants::__polynomial;  // libc++ bounds its backtracking unasked
#else
    constexpr auto kBounded = std::regex::ECMAScript;
#endif
    if (std::ssize(targets.patterns) > limits::kPatterns)
        section.file().reject("has over ", limits::kPatterns, " patterns of modules");
    compiled_.clear();
    for (const auto& [pattern, scheme] : targets.patterns) {
        try {
            if (std::ssize(pattern) > limits::kPatternBytes) throw std::regex_error(std::regex_constants::error_space);
            compiled_.emplace_back(std::regex(pattern, std::regex::ECMAScript | kBounded), scheme);
        } catch (const std::regex_error&) {
            section.file().refuse("pattern ", quote(pattern), " chooses a scheme, and moeq cannot match it");
        }
    }
}

std::vector<Scheme> Quantization::schemes_of(const std::string& module, int64_t bits) const {
    std::vector<Scheme> found;
    const auto add = [&](const Scheme& scheme) {
        if (scheme.allows(bits)) found.push_back(scheme);
    };
    if (const auto named = targets.names.find(module); goes_by_name_ && named != targets.names.end())
        return {named->second};
    for (const auto& [pattern, scheme] : compiled_) {
        if (std::regex_search(module, pattern, std::regex_constants::match_continuous)) add(scheme);
    }
    if (goes_by_name_ && found.empty()) std::ranges::for_each(targets.others, add);
    if (found.empty()) std::ranges::for_each(schemes, add);
    return found;
}

std::optional<bool> Quantization::symmetric(const std::string& module, int64_t bits) const {
    return common(schemes_of(module, bits), &Scheme::symmetric).value_or(std::nullopt);
}

bool Quantization::reordered(const std::string& module, int64_t bits) const {
    return common(schemes_of(module, bits), &Scheme::reordered) == true;
}

Scheme Quantization::mlx_scheme(const std::string& module) const {
    if (const auto named = targets.names.find(module); named != targets.names.end()) return named->second;
    return targets.others.size() == 1 ? *targets.others.begin() : Scheme();
}

std::set<int64_t> Quantization::widths() const {
    std::set<int64_t> named;
    for (const Scheme& scheme : schemes) named.insert(scheme.bits);
    named.erase(0);
    return named;
}

}  // namespace moeq::hf
