#pragma once

// Packing is a transposition and nothing else, so it loses nothing, adds nothing, and is cheap enough to do on the
// fly when weights are not repacked.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

inline constexpr int kWindowBytes = 16;
inline constexpr int kCopyTicks = 4;

/// How often the prefetcher ticks while this many blocks are packed.
template <class F>
MOEQ_INLINE int64_t pack_ticks(int64_t blocks) {
    return ceil_div(blocks, kChunkBlocks<F>) * kCopyTicks + blocks;
}

/// Loads a window of each lane's row: words[w] gets word w of every row.
template <class Isa>
MOEQ_INLINE void load_transposed(const uint8_t* first_row, int64_t stride, typename Isa::U32 (&words)[4]) {
    typename Isa::U32 rows[4];
    MOEQ_UNROLL
    for (int r = 0; r < 4; ++r) rows[r] = Isa::load_strided(first_row + r * stride, 4 * stride);
    const auto even_low = Isa::zip_low(rows[0], rows[2]), odd_low = Isa::zip_low(rows[1], rows[3]);
    const auto even_high = Isa::zip_high(rows[0], rows[2]), odd_high = Isa::zip_high(rows[1], rows[3]);
    words[0] = Isa::zip_low(even_low, odd_low);
    words[1] = Isa::zip_high(even_low, odd_low);
    words[2] = Isa::zip_low(even_high, odd_high);
    words[3] = Isa::zip_high(even_high, odd_high);
}

/// Packs one block of the rows from `row` on, a field at a time.
template <class Isa, class F, int Index = 0, int Begin = 0>
MOEQ_INLINE void pack_fields(const uint8_t* block, int64_t stride, int row, uint8_t* out) {
    if constexpr (Begin < F::kBlockBytes) {
        constexpr int kUnit = F::kFields[Index].unit_bytes;
        constexpr int kEnd = Begin + kUnit * F::kFields[Index].count;
        constexpr int kLastWindow = F::kBlockBytes - kWindowBytes;  // never read past the block
        static_assert(kEnd <= F::kBlockBytes && kLastWindow >= 0);
        static_assert(Begin + (kEnd - 1 - Begin) / kWindowBytes * kWindowBytes <= kLastWindow ||
                          (kLastWindow - Begin) % kUnit == 0,
                      "a unit would straddle two words of the last window");
        for (int piece = Begin; piece < kEnd; piece += kWindowBytes) {
            const int window = smaller(piece, kLastWindow);
            typename Isa::U32 words[4];
            load_transposed<Isa>(block + window, stride, words);
            MOEQ_UNROLL
            for (int at = 0; at < kWindowBytes; at += kUnit) {
                if (window + at < piece || window + at >= kEnd) continue;
                const auto units = words[at / 4] >> (at % 4 * 8);
                uint8_t* to = out + packed_offset(window + at, kUnit, row);
                if constexpr (kUnit == 4) store(to, units);
                if constexpr (kUnit == 2) store(to, Isa::low_halves(units));
                if constexpr (kUnit == 1) store(to, Isa::low_bytes(units));
            }
        }
        pack_fields<Isa, F, Index + 1, kEnd>(block, stride, row, out);
    }
}

/// Packs up to a chunk of a source panel.
///
/// The rows are copied side by side first. Source rows are often a multiple of 4 KiB apart, so that all would fall in
/// one cache set; and the copy is where missing rows and columns become zeros.
template <class Isa, class F>
[[gnu::noinline]] void pack_blocks(const Panel& source, int64_t first, int blocks, uint8_t* out,
                                   Prefetcher& prefetcher) {
    constexpr int kVectorBytes = sizeof(typename Isa::U32);
    constexpr int kStride = round_up(kChunkBlocks<F> * F::kBlockBytes, kVectorBytes);
    alignas(64) uint8_t rows[kPanelRows][kStride];
    Prefetcher ahead = prefetcher;

    const int64_t offset = first * F::kBlockBytes;
    const uint8_t* from = source.data + offset;
    const int64_t stride = source.row_bytes;
    // Whole vectors may run into the next row, but not past the last, and not where zeros are due.
    const bool whole_blocks = offset + blocks * F::kBlockBytes <= stride;
    const int64_t readable = source.rows * stride - offset - kStride;
    for (int r = 0; r < kPanelRows; ++r) {
        if (r % (kPanelRows / kCopyTicks) == 0) ahead.tick<2>();
        if (whole_blocks && r * stride <= readable) [[likely]] {
            MOEQ_UNROLL
            for (int at = 0; at < kStride; at += kVectorBytes) {
                store(rows[r] + at, load<typename Isa::U32>(from + r * stride + at));
            }
        } else {
            __builtin_memset(rows[r], 0, kStride);
            if (r < source.rows)
                __builtin_memcpy(rows[r], from + r * stride, smaller<int64_t>(kStride, stride - offset));
        }
    }
    for (int index = 0; index < blocks; ++index, out += F::kBlockBytes * kPanelRows) {
        ahead.tick<2>();
        for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
            pack_fields<Isa, F>(rows[row] + index * F::kBlockBytes, kStride, row, out);
        }
    }
    prefetcher = ahead;
}

template <class Isa, class F>
void pack_panel(const Panel& source, uint8_t* out) {
    constexpr int kMost = kChunkBlocks<F>;
    const auto blocks = static_cast<int>(ceil_div(source.cols, F::kBlockCols));
    const int64_t bytes = source.row_bytes * source.rows;
    Prefetcher next_panel(source.data + bytes, bytes, pack_ticks<F>(blocks), false);
    for (int first = 0; first < blocks; first += kMost, out += kMost * F::kBlockBytes * kPanelRows) {
        pack_blocks<Isa, F>(source, first, smaller(kMost, blocks - first), out, next_panel);
    }
}

}  // namespace moeq::cpu
