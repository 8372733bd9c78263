#pragma once

#include "cpu/isa/avx512_vnni.hpp"
#include "formats/scalars.hpp"

namespace moeq::cpu {
namespace {

/// The low and the high byte of each positive E4M3 code's bf16.
struct alignas(64) Bf16Bytes {
    uint8_t bytes[2][128] = {};

    constexpr Bf16Bytes() {
        for (int code = 0; code < 128; ++code) {
            const auto bits = std::bit_cast<uint32_t>(e4m3_to_f32(code));
            bytes[0][code] = bits >> 16;
            bytes[1][code] = bits >> 24;
        }
    }
};

/// With BF16 and VBMI: Zen 4 and Sapphire Rapids onwards.
struct Avx512Bf16 : Avx512Vnni {
    /// In each lane, adds the products of two pairs of bf16. Subnormal operands and results count as zero.
    MOEQ_INLINE static F32 dot_pairs(U32 a, U32 b, F32 sum) {
        return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
    }

    /// Each byte of `pairs` as a bf16, exactly: it is copied to both bytes of its result, and each looks itself up.
    MOEQ_INLINE static U32 e4m3_to_bf16(I16 pairs) {
        static constexpr Bf16Bytes kTable;
        constexpr U32 kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        constexpr __mmask64 kLowBytes = 0x5555555555555555;
        const Raw twice = _mm512_permutexvar_epi8(as<Raw>(kLane * 0x02020202 + 0x01010000),
                                                  _mm512_castsi256_si512(as<__m256i>(pairs)));
        Raw found = twice;
        MOEQ_UNROLL
        for (int byte = 0; byte < 2; ++byte) {
            found = _mm512_mask2_permutex2var_epi8(load<Raw>(kTable.bytes[byte]), found, kLowBytes << byte,
                                                   load<Raw>(kTable.bytes[byte] + 64));
        }
        return as<U32>(found) | (as<U32>(twice) & 0x80008000);
    }
};

}  // namespace
}  // namespace moeq::cpu
