#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>

#include "moeq/context.hpp"

namespace moeq::plugin {

/// From the environment, since a host has no way to pass options on.
struct Settings {
    /// Unset: pack weights unless that would keep them from a GPU.
    std::optional<bool> repack = flag("MOEQ_REPACK");
    bool dense = flag("MOEQ_DENSE").value_or(true);
    bool verbose = flag("MOEQ_VERBOSE").value_or(false);
    /// Weights are packed with it. Threads come later, from the host, and keep to its partitions.
    Context context = Context::shared({.partitions = count("MOEQ_PARTITIONS")});

    /// Throws if a variable has a wrong value.
    static const Settings& get() {
        static const Settings settings;
        return settings;
    }

  private:
    static std::string variable(const char* name) {
        const char* found = std::getenv(name);
        return found != nullptr ? found : "";
    }
    /// 0 if it is not set.
    static int count(const char* name) {
        const std::string text = variable(name);
        int value = 0;
        const char* end = std::from_chars(text.data(), text.data() + text.size(), value).ptr;
        if (!text.empty() && (value < 1 || end != text.data() + text.size()))
            throw std::invalid_argument(std::string(name) + " must be a positive number");
        return value;
    }
    static std::optional<bool> flag(const char* name) {
        const std::string text = variable(name);
        if (text.empty()) return std::nullopt;
        if (text != "0" && text != "1") throw std::invalid_argument(std::string(name) + " must be 0 or 1");
        return text == "1";
    }
};

}  // namespace moeq::plugin
