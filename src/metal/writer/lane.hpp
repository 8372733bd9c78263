#pragma once

// A row as a format's decoder sees it. Its functions write calls of kernels/lane.metal.

#include <cmath>
#include <map>

#include "metal/writer/traced.hpp"

namespace moeq::metal::writer {

/// The definitions of the tables that decoders have used.
inline std::string tables;

template <class T, size_t Size>
std::string name_of(const T (&table)[Size]) {
    static std::map<const void*, std::string> names;
    const auto [entry, is_new] = names.try_emplace(table, concat("kTable", sizeof(T), "x", Size, "_", names.size()));
    if (is_new) {
        tables += concat("constant ", type_name<T>(), " ", entry->second, "[", Size, "] = {");
        for (size_t i = 0; i < Size; ++i) tables += concat(i % 12 == 0 ? "\n    " : " ", +table[i], "u,");
        tables += "\n};\n\n";
    }
    return entry->second;
}

template <class F>
struct Lane {
    using Word = Traced<uint32_t>;
    using Float = Traced<float>;

    Word entries[4] = {};

    template <class T>
    static Traced<T> unit(int offset) {
        return compute<T>("unit<", type_name<T>(), ">(block, row, ", offset, ")");
    }
    static Word word(int offset) { return unit<uint32_t>(offset); }
    static Traced<int16_t> half(int offset) { return unit<int16_t>(offset); }
    static Float f16(int offset) { return from_f16(half(offset)); }
    static Traced<int> i16(int offset) { return convert<int>(half(offset)); }
    static Traced<int> i8(int offset) { return convert<int>(unit<int8_t>(offset)); }

    static Float side(const char* function, int first_col) {
        return compute<float>(function, "(bank, row, step * kLanes + ", first_col, ")");
    }
    static Float side_scale(int group) { return side("side_scale", group * F::kGroupCols) * F::kSideFactor; }
    static Float side_bias(int group) { return side("side_bias", group * F::kGroupCols); }

    static Word bits(int offset, int from, int width, int to = 0) {
        const Word moved = from >= to ? word(offset) >> (from - to) : word(offset) << (to - from);
        return moved & 0x01010101U * (((1U << width) - 1) << to);
    }
    static Word run_bits(int offset, int run_offset, int from, int width, int to) {
        return bits(offset + run_offset, from, width, to);
    }
    static Word bit_field(int offset, int index, int width) {
        return (word(offset + index * width / 32 * 4) >> (index * width % 32)) & ((1U << width) - 1);
    }
    static Word shift_right(const auto& value, int count) { return as_word(value) >> count; }
    static Word byte_of(const Word& value, int index) { return (value >> (8 * index)) & 255U; }
    /// For halves whose low bytes are zero.
    static Word low_products(const Word& halves, uint32_t factor) { return ((halves >> 8) * factor << 8) & 0xFF00FF00; }
    static Word high_products(const Word& halves, uint32_t factor) {
        return ((halves >> 8) * factor >> 8) & 0x00FF00FFU;
    }

    template <const uint8_t (&Table)[16]>
    static Word map(const Word& indices) {
        return compute<uint32_t>("map_bytes(", name_of(Table), ", ", indices, ")");
    }
    template <const auto& Table>
    static Word lookup(const Word& index) {
        return compute<uint32_t>(name_of(Table), "[", index & static_cast<uint32_t>(std::size(Table) - 1), "]");
    }
    template <const auto& Table>
    static Word lookup_pair(const Word& indices) {
        const Word low = lookup<Table>(indices);
        return low | lookup<Table>(indices >> 16) << 16;
    }

    static Float to_float(const auto& value) { return convert<float>(convert<int>(value)); }
    static Float as_float(const auto& pattern) { return compute<float>("as_type<float>(", pattern, ")"); }
    static Word as_word(const auto& value) { return convert<uint32_t>(value); }
    static Word low_halves(const Word& value) { return value; }
    static Float from_f16(const auto& half) { return compute<float>("from_f16(", as_word(half), ")"); }
    static Float e4m3_magnitude(const Traced<int>& code, int power) {
        return compute<float>("e4m3_magnitude(", as_word(code), ")") * std::ldexp(1.0F, power);
    }
};

}  // namespace moeq::metal::writer
