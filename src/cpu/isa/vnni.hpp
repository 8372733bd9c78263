#pragma once

#include "cpu/isa/vectors.hpp"
#include "cpu/isa/x86.hpp"

namespace moeq::cpu {

/// Adds byte products straight into 32 bits, so that no code is too wide.
template <class Base>
struct WithVnni : Base {
    using typename Base::I32;
    using typename Base::Partial;
    using typename Base::U32;

    static constexpr bool kStreamsCheapCodes = true;
    static constexpr int kMaxCode = 255;
    static constexpr int depth(int /*max_code*/) { return INT32_MAX; }

    MOEQ_INLINE static Partial dot(U32 codes, U32 x) { return dot_add(Partial{}, codes, x); }
    MOEQ_INLINE static Partial dot_add(Partial sum, U32 codes, U32 x) {
        x86::vpdpbusd(sum, as<Partial>(codes), as<Partial>(x));
        return sum;
    }
    MOEQ_INLINE static I32 widen(Partial sum, int factor) { return as<I32>(sum) * factor; }
};

}  // namespace moeq::cpu
