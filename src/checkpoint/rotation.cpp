#include "checkpoint/rotation.hpp"

#include <algorithm>
#include <bit>

#include "checkpoint/json_section.hpp"

namespace moeq {
namespace {

constexpr std::string_view kPrefix = "prism.hadamard.";

std::string key_of(const char* name) { return concat(kPrefix, name); }

/// Returns the position of the word among those that are known.
size_t check_word(const MappedFile& file, std::string_view key, std::optional<std::string_view> word,
                  std::initializer_list<std::string_view> known) {
    const auto* found = std::ranges::find(known, word.value_or(""));
    if (found == known.end())
        file.refuse(key, " is ", quote(word.value_or("")), ", a rotation that moeq does not know");
    return found - known.begin();
}

}  // namespace

bool Rotation::reads_key(std::string_view key) {
    constexpr std::string_view kNames[] = {"version",     "block_size",    "transform",           "axis",
                                           "sign_mode",   "sign_widths",   "sign_values",         "weight_names",
                                           "tied_output", "gdn_v_grouped", "inverse_weight_names"};
    return key.starts_with(kPrefix) && std::ranges::count(kNames, key.substr(kPrefix.size())) != 0;
}

Rotation::Rotation(const gguf::File& file) {
    const auto next = file.metadata().lower_bound(kPrefix);
    if (next == file.metadata().end() || !next->first.starts_with(kPrefix)) return;
    const MappedFile& mapping = file_.emplace(file.mapping());
    const auto word = [&](const char* name, std::initializer_list<std::string_view> known) {
        return check_word(mapping, key_of(name), file.string(key_of(name)), known);
    };
    check_word(mapping, key_of("version"), concat(file.integer(key_of("version")).value_or(0)), {"1", "2"});
    word("transform", {"normalized-sylvester-walsh-hadamard"});
    word("axis", {"input-last-dimension"});
    set_block(file.integer(key_of("block_size")).value_or(0));
    regroups_heads_ = file.integer(key_of("gdn_v_grouped")) > 0;
    for (const char* list : {"weight_names", "inverse_weight_names"}) {
        for (const std::string_view name : file.strings(key_of(list))) names_.emplace(name);
    }
    if (names_.empty()) mapping.reject("has no ", key_of("weight_names"));
    if (word("sign_mode", {"identity", "explicit"}) == 0) return;
    const std::vector<int64_t> values = file.integers(key_of("sign_values"));
    std::span rest(values);
    for (const int64_t width : file.integers(key_of("sign_widths"))) {
        const std::span own = rest.first(std::clamp<int64_t>(width, 0, std::ssize(rest)));
        add_signs(width, {own.begin(), own.end()});
        rest = rest.subspan(own.size());
    }
    if (!rest.empty() || signs_.empty()) mapping.reject(key_of("sign_widths"), " does not fit the signs");
}

Rotation::Rotation(const std::filesystem::path& folder) {
    if (std::error_code unreadable; !exists(symlink_status(folder / kManifest, unreadable))) return;
    const MappedFile& file = file_.emplace(folder / kManifest);
    const hf::Json whole = hf::parse_config(file);
    const hf::Section manifest(file, whole), transform = manifest.section("transform").value_or(manifest);
    check_word(file, "kind", manifest.text("kind"), {"hadamard-weight-fold"});
    check_word(file, "schema_version", concat(manifest.integer("schema_version").value_or(0)), {"1", "2", "3"});
    check_word(file, "transform.name", transform.text("name"), {"normalized-signed-sylvester-walsh-hadamard"});
    set_block(transform.integer("block_size").value_or(0));
    manifest.for_each_member("tensors", [&](const std::string&, const hf::Section& one) {
        check_word(file, "axis", concat(one.integer("axis").value_or(0)), {"-1"});
        if (const auto role = one.text("role"))
            check_word(file, "role", role, {"fold-before-matmul", "inverse-after-lookup"});
        names_.insert(one.text("name").value_or(""));
    });
    const hf::Json* listed = manifest.list("tensors");
    if (names_.empty() || listed == nullptr || names_.size() != listed->size())
        file.reject("must list each of its tensors once");
    if (check_word(file, "sign_mode", transform.text("sign_mode"), {"identity", "explicit"}) == 0) return;
    const hf::Json* signs = manifest.find("signs");
    if (signs == nullptr || !signs->is_object() || signs->empty()) file.reject("has no signs");
    for (const hf::Json& list : *signs) {
        std::vector<float> values;
        for (const hf::Json& sign : list) values.push_back(sign.is_number() ? sign.get<float>() : 0);
        const int64_t width = std::ssize(values);
        add_signs(signs->contains(concat(width)) ? width : 0, std::move(values));
    }
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): the file is set before any of these runs
void Rotation::set_block(int64_t size) {
    if (size < 1 || !std::has_single_bit<uint64_t>(size))
        file_->reject("rotates blocks of ", size, ", which is not a power of two");
    block_ = size;
}

void Rotation::add_signs(int64_t width, std::vector<float> signs) {
    const bool sound = width > 0 && std::ssize(signs) == width &&
                       std::ranges::all_of(signs, [](float sign) { return sign == 1 || sign == -1; });
    if (!sound || !signs_.emplace(width, std::move(signs)).second)
        file_->reject("must have one list of 1 and -1 for each width that it rotates");
}

void Rotation::apply(Weights& weights, const std::string& name, const Keeper& keeper) const {
    if (!weights.input_scales.empty() || (regroups_heads_ && name.ends_with(".ssm_out.weight")))
        file_->refuse("rotates ", quote(name), ", whose inputs are also scaled or reordered");
    weights.hadamard_block = block_;
    if (!signs_.empty()) {
        const auto signs = signs_.find(weights.shape.cols);
        if (signs == signs_.end())
            file_->reject("has no signs for the ", weights.shape.cols, " columns of ", quote(name));
        weights.input_scales = keeper.keep(signs->second);
    }
    blame(*file_, "tensor " + quote(name), [&] { weights.validate(); });
}
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace moeq
