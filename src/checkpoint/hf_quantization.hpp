#pragma once

#include <map>
#include <optional>
#include <regex>
#include <set>
#include <string>
#include <vector>

#include "moeq/weights.hpp"

namespace moeq::hf {

class Section;

/// The quant_method of folders that moeq saved, and the newest version of them.
inline constexpr std::string_view kOwnMethod = "moeq";
inline constexpr int64_t kOwnVersion = 1;

/// How some of a model's matrices are quantized. A matrix's tensors choose among the schemes, and its name does
/// where they cannot.
struct Scheme {
    int64_t bits = 0;  ///< 0 if it is not given, like the next three.
    int64_t group_size = 0;
    int64_t block_rows = 0;
    int64_t block_cols = 0;
    std::optional<bool> symmetric;
    bool reordered = false;  ///< Each matrix has an index of its groups.

    bool allows(int64_t width) const { return bits == 0 || bits == width; }
    auto operator<=>(const Scheme&) const = default;
};

/// Which modules have which scheme, in order of precedence.
struct Targets {
    std::map<std::string, Scheme> names;
    std::map<std::string, Scheme> patterns;  ///< They match the start of a name.
    std::set<Scheme> others;
};

/// What a quantized checkpoint's tensors do not show.
struct Quantization {
    std::string method;  ///< quant_method, in lower case.
    std::set<Scheme> schemes;
    Targets targets;
    /// GPTQ's checkpoint_format or AWQ's version, in lower case.
    std::string packing;
    /// ModelOpt's pre_quant_scale.
    bool scales_inputs = false;

    /// Adds a quantization_config, or a file like one. It refuses a key that it does not know.
    void read(const Section& section);

    /// Of the module, such as "model.layers.0.self_attn.o_proj". Nothing if the config does not tell.
    std::optional<bool> symmetric(const std::string& module, int64_t bits) const;
    bool reordered(const std::string& module, int64_t bits) const;
    /// MLX's config has a scheme for the whole model, and may have one under a module's name.
    Scheme mlx_scheme(const std::string& module) const;
    /// Those that the schemes name.
    std::set<int64_t> widths() const;

  private:
    std::vector<Scheme> schemes_of(const std::string& module, int64_t bits) const;
    void compile_patterns(const Section& section);

    /// Empty unless two schemes of one width disagree.
    std::vector<std::pair<std::regex, Scheme>> compiled_;
    bool goes_by_name_ = false;
};

}  // namespace moeq::hf
