#pragma once

#include "cpu/isa/neon_dot.hpp"

namespace moeq::cpu {
namespace {

/// With SMMLA, which multiplies 8 columns of two tokens by two rows: Graviton 3 and Apple M2 onwards.
struct NeonI8mm : NeonDot {
    static constexpr TileShape kInt8Tile{4, 2, 0};

    /// Columns 8 * `octet` and on, of two tokens.
    MOEQ_INLINE static U32 octets_of(const int8_t* first, const int8_t* second, int octet) {
        return halves(load<U32>(first + octet / 2 * 16), load<U32>(second + octet / 2 * 16), octet % 2);
    }
    /// a, a, b, b
    MOEQ_INLINE static F32 both(float a, float b) {
        return as<F32>(vzip1q_u64(as<uint64x2_t>(splat(a)), as<uint64x2_t>(splat(b))));
    }
    /// The sums are those of the first token with both rows, then those of the second.
    MOEQ_INLINE static Partial dot_add(Partial sum, U32 two_rows, U32 two_tokens) {
        return vmmlaq_s32(sum, as<int8x16_t>(two_tokens), as<int8x16_t>(two_rows));
    }
    /// The low or the high halves of a and b.
    template <class Vector>
    MOEQ_INLINE static Vector halves(Vector a, Vector b, int high) {
        const auto first = as<uint64x2_t>(a), second = as<uint64x2_t>(b);
        return as<Vector>(high != 0 ? vzip2q_u64(first, second) : vzip1q_u64(first, second));
    }
};

}  // namespace
}  // namespace moeq::cpu
