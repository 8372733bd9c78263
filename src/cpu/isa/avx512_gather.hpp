#pragma once

#include "cpu/isa/avx512_vnni.hpp"

namespace moeq::cpu {
namespace {

/// For Intel's cores since Sapphire Rapids, where gathers read a large codebook up to three times as fast as permutes.
struct Avx512Gather : Avx512Vnni {
    template <class F>
    static constexpr bool kHasKernel = F::kLargeCodebook;

    /// Gathers the aligned word around each entry, so that nothing outside the table is read.
    template <int Size>
    MOEQ_INLINE static U32 lookup_pair(const uint16_t (&table)[Size], U32 indices) {
        const auto entry = [&](U32 index) MOEQ_INLINE_LAMBDA {
            const Raw two = _mm512_i32gather_epi32(as<Raw>((index >> 1) & (Size / 2 - 1)), table, 4);
            return as<U32>(_mm512_rorv_epi32(two, as<Raw>(index << 4)));
        };
        return (entry(indices) & 0xFFFF) | (entry(indices >> 16) << 16);
    }
};

}  // namespace
}  // namespace moeq::cpu
