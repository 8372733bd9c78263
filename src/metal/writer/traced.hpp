#pragma once

// Values whose operators compute nothing, and write the Metal statement that would.

#include <cstdint>
#include <iomanip>
#include <set>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "support/errors.hpp"

namespace moeq::metal::writer {

template <class T>
constexpr const char* type_name() {
    if (std::is_same_v<T, float>) return "float";
    if (std::is_same_v<T, bool>) return "bool";
    if (sizeof(T) == 1) return std::is_signed_v<T> ? "int8_t" : "uchar";
    if (sizeof(T) == 2) return std::is_signed_v<T> ? "short" : "ushort";
    return std::is_signed_v<T> ? "int" : "uint";
}

/// Straight-line code, with each expression once.
class Body {
  public:
    /// Returns the name of the value.
    std::string define(const char* type, const std::string& expression) {
        for (const Line& line : lines_) {
            if (line.type == type && line.expression == expression) return line.name;
        }
        lines_.push_back({type, concat("v", lines_.size()), expression});
        return lines_.back().name;
    }
    void assign(const std::string& target, const std::string& expression) {
        lines_.push_back({"", target, expression});
    }

    /// Without the values that no assignment needs.
    std::string text(const std::string& indent) const {
        std::string text;
        std::set<std::string> needed;
        for (const Line& line : std::vector(lines_.rbegin(), lines_.rend())) {
            if (!line.type.empty() && !needed.contains(line.name)) continue;
            std::string word;
            for (const char c : line.expression + " ") {
                std::isalnum(c) != 0 ? word.push_back(c) : void(needed.insert(std::exchange(word, {})));
            }
            const std::string start = line.type.empty() ? "" : "const " + line.type + " ";
            text.insert(0, concat(indent, start, line.name, " = ", line.expression, ";\n"));
        }
        return text;
    }

  private:
    struct Line {
        std::string type;
        std::string name;
        std::string expression;
    };
    std::vector<Line> lines_;
};

/// The one that is being written.
inline Body body;

template <class T>
struct Traced {
    using Type = T;
    std::string name;
};

template <class T>
std::string text_of(const Traced<T>& value) {
    return value.name;
}
inline std::string text_of(const char* text) { return text; }
inline std::string text_of(const std::string& text) { return text; }
inline std::string text_of(int value) { return concat(value); }
inline std::string text_of(uint32_t value) { return concat("0x", std::hex, std::uppercase, value, "u"); }
inline std::string text_of(float value) { return concat(std::showpoint, std::setprecision(9), value, "f"); }

/// The value of the expression that these parts spell.
template <class T, class... Parts>
Traced<T> compute(const Parts&... parts) {
    return {body.define(type_name<T>(), (text_of(parts) + ...))};
}

template <class T, class From>
Traced<T> convert(const Traced<From>& value) {
    if constexpr (std::is_same_v<T, From>) {
        return value;
    } else {
        return compute<T>(type_name<T>(), "(", value, ")");
    }
}

// As with a vector, the traced side decides the type, and 16 bits stay 16 bits.
#define MOEQ_TRACE(op)                                                                                      \
    template <class T>                                                                                      \
    Traced<T> operator op(const Traced<T>& left, const auto& right) {                                       \
        if constexpr (sizeof(T) < 4) return compute<T>(type_name<T>(), "(", left, " " #op " ", right, ")"); \
        return compute<T>(left, " " #op " ", right);                                                        \
    }
MOEQ_TRACE(+)
MOEQ_TRACE(-)
MOEQ_TRACE(*)
MOEQ_TRACE(&)
MOEQ_TRACE(|)
MOEQ_TRACE(^)
#undef MOEQ_TRACE

template <class T>
Traced<T> operator>>(const Traced<T>& value, int count) {
    return count == 0 ? value : convert<T>(compute<decltype(+T())>(value, " >> ", count));
}

/// C++14 does not define it for negative numbers.
template <class T>
Traced<T> operator<<(const Traced<T>& value, int count) {
    return count == 0 ? value : convert<T>(compute<uint32_t>(convert<uint32_t>(value), " << ", count));
}

inline Traced<float> operator-(const Traced<float>& value) { return compute<float>("-", value); }
inline Traced<bool> operator<(const Traced<int>& left, int right) { return compute<bool>(left, " < ", right); }
inline Traced<bool> operator==(const Traced<int>& left, int right) { return compute<bool>(left, " == ", right); }

template <class Either, class Or>
Or either(Traced<bool> condition, Either where_true, Or where_false) {
    return compute<typename Or::Type>(condition, " ? ", where_true, " : ", where_false);
}

}  // namespace moeq::metal::writer
