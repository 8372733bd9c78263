#pragma once

#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>

namespace moeq::plugin {

/// From the environment, since a host has no way to pass options on.
struct Settings {
    /// Unset: pack weights unless that would keep them from a GPU.
    std::optional<bool> repack = flag("MOEQ_REPACK");
    bool dense = flag("MOEQ_DENSE").value_or(true);
    bool verbose = flag("MOEQ_VERBOSE").value_or(false);

    /// Throws if a variable has a wrong value.
    static const Settings& get() {
        static const Settings settings;
        return settings;
    }

  private:
    static std::optional<bool> flag(const char* name) {
        const char* found = std::getenv(name);
        const std::string text = found != nullptr ? found : "";
        if (text.empty()) return std::nullopt;
        if (text != "0" && text != "1") throw std::invalid_argument(std::string(name) + " must be 0 or 1");
        return text == "1";
    }
};

}  // namespace moeq::plugin
