#pragma once

#include "cpu/isa/avx512.hpp"

namespace moeq::cpu {
namespace {

/// Adds byte products straight into 32 bits, so that no code is too wide: Cascade Lake and Zen 4 onwards.
struct Avx512Vnni : Avx512 {
    static constexpr bool kStreamsCheapCodes = true;
    static constexpr int kMaxCode = 255;
    static constexpr int depth(int /*max_code*/) { return INT32_MAX; }

    MOEQ_INLINE static Partial dot(U32 codes, U32 x) { return dot_add(Partial{}, codes, x); }
    /// In assembly, since GCC 12 copies the sum to another register around every use of the intrinsic.
    MOEQ_INLINE static Partial dot_add(Partial sum, U32 codes, U32 x) {
        asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
        return sum;
    }
    MOEQ_INLINE static I32 widen(Partial sum, int factor) { return as<I32>(sum) * factor; }
};

}  // namespace
}  // namespace moeq::cpu
