#include "support/errors.hpp"

#include <cstdint>

namespace moeq {
namespace {

/// The bytes in the first character if it is well-formed UTF-8 and no control character, otherwise 0.
size_t printable_length(std::string_view text) {
    const auto lead = static_cast<uint8_t>(text[0]);
    if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
    const size_t length = lead >= 0xF0 ? 4 : (lead >= 0xE0 ? 3 : 2);
    if (lead < 0xC2 || lead > 0xF4 || text.size() < length) return 0;
    uint32_t code = lead & (0x7FU >> length);
    for (const char next : text.substr(1, length - 1)) {
        if ((next & 0xC0) != 0x80) return 0;
        code = code << 6 | (next & 0x3F);
    }
    constexpr uint32_t kLowest[] = {0xA0, 0x800, 0x10000};  // below: C1 controls and overlong forms
    const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    const bool reorders_or_breaks = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
    return code >= kLowest[length - 2] && code <= 0x10FFFF && !surrogate && !reorders_or_breaks ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
    constexpr std::string_view kDigits = "0123456789abcdef";
    std::string shown;
    while (!text.empty()) {
        const size_t length = printable_length(text);
        if (length != 0) {
            shown += text.substr(0, length);
        } else {
            const auto byte = static_cast<uint8_t>(text[0]);
            shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
        }
        text.remove_prefix(length != 0 ? length : 1);
    }
    return shown;
}

std::string quote(std::string_view text) {
    constexpr size_t kLongest = 1024;
    return concat("'", printable(text.substr(0, kLongest)), text.size() > kLongest ? "...'" : "'");
}

}  // namespace moeq
