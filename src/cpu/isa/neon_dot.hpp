#pragma once

#include "cpu/isa/neon.hpp"

namespace moeq::cpu {
namespace {

/// With SDOT: Graviton 2, Ampere Altra and Apple M1 onwards.
struct NeonDot : Neon {
    static constexpr TileShape kInt8Tile{4, 2, 2};
    static constexpr bool kUnrollsSteps = true;
    static constexpr int depth(int /*max_code*/) { return INT32_MAX; }

    using Partial = int32x4_t;

    /// Or the compiler keeps a register of zeros, and copies that.
    MOEQ_INLINE static Partial cleared() {
        Partial zeros;
        asm volatile("movi %0.2d, #0" : "=w"(zeros));
        return zeros;
    }

    /// SDOT takes its four activations from any lane, so one load serves four quads and nothing is broadcast.
    struct Quad {
        int8x16_t sixteen;
        int lane;
    };
    MOEQ_INLINE static Quad quad_of(const int8_t* x, int quad) { return {vld1q_s8(x + quad / 4 * 16), quad % 4}; }

    MOEQ_INLINE static Partial dot(U32 codes, Quad x) { return dot_add(cleared(), codes, x); }
    MOEQ_INLINE static Partial dot_add(Partial sum, U32 codes, Quad x) {
        switch (x.lane) {
            case 0: return vdotq_laneq_s32(sum, as<int8x16_t>(codes), x.sixteen, 0);
            case 1: return vdotq_laneq_s32(sum, as<int8x16_t>(codes), x.sixteen, 1);
            case 2: return vdotq_laneq_s32(sum, as<int8x16_t>(codes), x.sixteen, 2);
            default: return vdotq_laneq_s32(sum, as<int8x16_t>(codes), x.sixteen, 3);
        }
    }
    MOEQ_INLINE static Partial dot_add(Partial sum, U32 codes, U32 x) {
        return vdotq_s32(sum, as<int8x16_t>(codes), as<int8x16_t>(x));
    }
    MOEQ_INLINE static I32 widen(Partial sum, int factor) { return as<I32>(sum) * factor; }
};

}  // namespace
}  // namespace moeq::cpu
