#pragma once

#include "support/compiler.hpp"

namespace moeq {

template <class T, class U>
MOEQ_INLINE constexpr T ceil_div(T value, U divisor) {
    return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class U>
MOEQ_INLINE constexpr T round_up(T value, U multiple) {
    return ceil_div(value, multiple) * static_cast<T>(multiple);
}

// std::min and std::max for kernels, which must not instantiate shared templates.
template <class T>
MOEQ_INLINE constexpr T smaller(T a, T b) {
    return b < a ? b : a;
}

template <class T>
MOEQ_INLINE constexpr T larger(T a, T b) {
    return a < b ? b : a;
}

/// A value at any alignment.
template <class T>
MOEQ_INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
MOEQ_INLINE void store(void* to, T value) {
    __builtin_memcpy(to, &value, sizeof value);
}

}  // namespace moeq
