#pragma once

#include "cpu/isa/avx512_vnni.hpp"

namespace moeq::cpu {
namespace {

/// With BF16 and VBMI: Zen 4 and Sapphire Rapids onwards.
struct Avx512Bf16 : Avx512Vnni {
    /// In each lane, adds the products of two pairs of bf16. Subnormal operands and results count as zero.
    MOEQ_INLINE static F32 dot_pairs(U32 a, U32 b, F32 sum) {
        return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
    }
};

}  // namespace
}  // namespace moeq::cpu
