#include "support/names.hpp"

#include <cmath>
#include <regex>
#include <vector>

#include "moeq/memory.hpp"

namespace moeq {

size_t edit_distance(std::string_view a, std::string_view b) {
    const auto same = [&](size_t i, size_t j) { return lower_case(a[i - 1]) == lower_case(b[j - 1]); };
    std::vector between(a.size() + 1, std::vector<size_t>(b.size() + 1));  // their first i and j letters
    for (size_t i = 0; i <= a.size(); ++i) {
        for (size_t j = 0; j <= b.size(); ++j) {
            size_t& distance = between[i][j] = i + j;
            if (i == 0 || j == 0) continue;
            distance =
                std::min({between[i - 1][j] + 1, between[i][j - 1] + 1, between[i - 1][j - 1] + (same(i, j) ? 0 : 1)});
            if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j))
                distance = std::min(distance, between[i - 2][j - 2] + 1);
        }
    }
    return between[a.size()][b.size()];
}

int64_t parse_bytes(std::string_view text) {
    static const std::regex kSize(R"(([0-9]{1,18})(?:[.]([0-9]{1,6}))? *(?:([kmgt])(i?))?b?)");
    const std::string lower = lower_case(trimmed(text).substr(0, 40));
    std::smatch parts;
    require(std::regex_match(lower, parts, kSize), quote(text), " is not a size such as 24G or 512MiB");
    const auto power = parts[3].matched ? std::string_view("kmgt").find(parts.str(3)) + 1 : 0;
    const double fraction =
        static_cast<double>(parts[2].matched ? std::stoll(parts[2]) : 0) / std::pow(10, parts[2].length());
    const double bytes =
        (static_cast<double>(std::stoll(parts[1])) + fraction) * std::pow(parts[4].length() != 0 ? 1024 : 1000, power);
    require(bytes >= 1 && bytes < 0x1p62, "a size of ", quote(text), " is out of range");
    return std::llround(bytes);
}

}  // namespace moeq
