#pragma once

// The inverse of pack.hpp.

#include "cpu/kernels/pack.hpp"

namespace moeq::cpu {

/// Word w of every lane's row comes from words[w].
template <class Isa>
MOEQ_INLINE void store_transposed(uint8_t* first_row, int64_t stride, const typename Isa::U32 (&words)[4]) {
    typename Isa::U32 rows[4];
    transpose<Isa>(words, rows);
    MOEQ_UNROLL
    for (int r = 0; r < 4; ++r) Isa::store_strided(first_row + r * stride, 4 * stride, rows[r]);
}

/// Unpacks one block of a vector of rows. A field's last window runs past it, and the next field overwrites that.
template <class Isa, class F, int Index = 0, int Begin = 0>
MOEQ_INLINE void unpack_fields(const Lanes<Isa>& b, uint8_t* block, int64_t stride) {
    if constexpr (Begin < F::kBlockBytes) {
        constexpr int kUnit = F::kFields[Index].unit_bytes;
        constexpr int kEnd = Begin + kUnit * F::kFields[Index].count;
        constexpr int kDealtBits = F::kFields[Index].dealt_bits;
        for (int window = Begin; window < kEnd; window += kWindowBytes) {
            typename Isa::U32 words[4] = {};
            MOEQ_UNROLL
            for (int at = 0; at < kWindowBytes; at += kUnit) {
                if (window + at >= kEnd) continue;
                typename Isa::U32 units;
                if constexpr (kUnit == 4) units = b.word(window + at);
                if constexpr (kUnit == 2) units = b.as_word(b.i16(window + at)) & 0xFFFF;
                if constexpr (kUnit == 1) units = b.as_word(b.i8(window + at)) & 0xFF;
                if constexpr (kDealtBits != 0) units = format::undeal(units, kDealtBits);
                words[at / 4] |= units << (at % 4 * 8);
            }
            store_transposed<Isa>(block + window, stride, words);
        }
        unpack_fields<Isa, F, Index + 1, kEnd>(b, block, stride);
    }
}

template <class Isa, class F>
MOEQ_INLINE void unpack_regrouped(const Lanes<Isa>& b, uint8_t* block, int64_t stride) {
    typename Isa::U32 packed[F::kBlockBytes / 4], source[8] = {};
    MOEQ_UNROLL
    for (int i = 0; i < F::kBlockBytes / 4; ++i) packed[i] = b.word(4 * i);
    F::ungroup(packed, source);
    store_transposed<Isa>(block, stride, {source[0], source[1], source[2], source[3]});
    store_transposed<Isa>(block + kWindowBytes, stride, {source[4], source[5], source[6], source[7]});
}

/// Pieces of the rows are put together in the first-level cache, and then written in whole cache lines.
template <class Isa, class F>
void unpack_rows(const Unpack& job) {
    constexpr int kBlocks = larger(512 / F::kBlockBytes, 1), kPieceBytes = kBlocks * F::kBlockBytes;
    constexpr int kStride = (ceil_div(kPieceBytes + kWindowBytes, 64) | 1) * 64;
    alignas(64) uint8_t pieces[kPanelRows * kStride];
    const int64_t end = job.offset + job.bytes;
    for (int64_t first = job.offset - job.offset % F::kBlockBytes; first < end; first += kPieceBytes) {
        const int64_t from = larger(first, job.offset), to = smaller(first + kPieceBytes, end);
        for (int64_t at = first; at < to; at += F::kBlockBytes) {
            const uint8_t* block = job.panel + at * kPanelRows;
            for (int line = 0; line < F::kBlockBytes * kPanelRows; line += 64) __builtin_prefetch(block + line + 8192);
            for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
                if constexpr (uint8_t* piece = pieces + row * kStride + (at - first); F::kRegrouped) {
                    unpack_regrouped<Isa, F>({block, row}, piece, kStride);
                } else {
                    unpack_fields<Isa, F>({block, row}, piece, kStride);
                }
            }
        }
        for (int row = 0; row < job.rows; ++row) {
            __builtin_memcpy(job.out + row * job.bytes + (from - job.offset),
                             pieces + (job.first_row + row) * kStride + (from - first), to - from);
        }
    }
}

}  // namespace moeq::cpu
