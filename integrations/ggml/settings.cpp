#include "settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "messages.hpp"
#include "moeq/moeq.h"
#include "moeq/moeq.hpp"

namespace moeq::plugin {
namespace {

/// The value is not repeated, since it may hold anything.
void ignore(const char* name, const std::string& wanted) {
    say(fmt::format("{} is ignored: it must be {}", name, wanted));
}

std::optional<bool> read_flag(const char* name) {
    const std::string text = variable(name);
    if (!text.empty() && !parse_flag(text)) ignore(name, "0 or 1");
    return parse_flag(text);
}

int read_partitions() {
    constexpr int kMost = 1024;
    const std::string text = variable("MOEQ_PARTITIONS");
    int count = 0;
    const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
    if (end == text.data() + text.size() && count >= 0 && count <= kMost) return count;
    ignore("MOEQ_PARTITIONS", fmt::format("a number up to {}", kMost));
    return 0;
}

std::optional<int64_t> read_ram_budget() {
    try {
        return ram_budget_setting();
    } catch (const Error&) {
        ignore("MOEQ_RAM_BUDGET", "a size such as 24G");
        return {};
    }
}

const char* read_isa() {
    const std::string wanted = variable("MOEQ_ISA");
    const std::vector<std::string> names = isas();
    const auto found = std::ranges::find(names, wanted);
    if (!wanted.empty() && wanted != "auto" && found == names.end())
        ignore("MOEQ_ISA", fmt::format("one of {}", fmt::join(names, ", ")));
    return moeq_isa_name(found != names.end() ? found - names.begin() : 0);
}

}  // namespace

std::string variable(const char* name) {
    const char* found = std::getenv(name);
    std::string text = found != nullptr ? found : "";
    text.erase(0, text.find_first_not_of(" \t\r"));
    text.erase(text.find_last_not_of(" \t\r") + 1);
    for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    return text;
}

std::optional<bool> parse_flag(const std::string& text) {
    if (text == "1" || text == "true" || text == "yes" || text == "on" || text == "enabled") return true;
    if (text == "0" || text == "false" || text == "no" || text == "off" || text == "disabled") return false;
    return std::nullopt;
}

const Settings& Settings::get() {
    static const Settings settings{.repack = read_flag("MOEQ_REPACK"),
                                   .widen = read_flag("MOEQ_WIDEN"),
                                   .ram_budget = read_ram_budget(),
                                   .dense = read_flag("MOEQ_DENSE").value_or(true),
                                   .attention = read_flag("MOEQ_ATTENTION").value_or(true),
                                   .verbose = read_flag("MOEQ_VERBOSE").value_or(false),
                                   .partitions = read_partitions(),
                                   .isa = read_isa()};
    return settings;
}

}  // namespace moeq::plugin
