#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace moeq::plugin {

/// From the environment, since a host has no way to pass options on. A wrong value gets a line, and the default.
struct Settings {
    /// Unset: pack weights unless the host's flags forbid it, or that would keep them from a GPU.
    std::optional<bool> repack;
    /// Unset: widen codebook formats if the model has room.
    std::optional<bool> widen;
    /// Unset: stream experts only if the model does not fit.
    std::optional<int64_t> ram_budget;
    bool dense = true;
    bool attention = true;
    bool verbose = false;
    int partitions = 0;
    const char* isa = "";

    static const Settings& get();
};

/// Without spaces around it, and in lower case. Empty if it is not set.
std::string variable(const char* name);
std::optional<bool> parse_flag(const std::string& text);

}  // namespace moeq::plugin
