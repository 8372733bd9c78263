#pragma once

// Packing is a transposition and nothing else, so it loses nothing, adds nothing, and is cheap enough to do on the
// fly when weights are not repacked.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

inline constexpr int kWindowBytes = 16;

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

/// Packs `blocks` blocks of a source panel, with a tick for each.
template <class Isa, class F>
[[gnu::noinline]] void pack_blocks(const Panel& source, int64_t first, int blocks, uint8_t* out,
                                   Prefetcher<Isa>& prefetcher) {
    Prefetcher<Isa> ahead = prefetcher;
    for (int64_t index = first; index < first + blocks; ++index, out += F::kBlockBytes * kPanelRows) {
        ahead.tick();
        const uint8_t* block = source.data + index * F::kBlockBytes;
        int64_t stride = source.row_bytes;
        const int64_t present = smaller<int64_t>(F::kBlockBytes, stride - index * F::kBlockBytes);
        uint8_t padded[kPanelRows][F::kBlockBytes];
        if (source.rows < kPanelRows || present < F::kBlockBytes) [[unlikely]] {
            __builtin_memset(padded, 0, sizeof padded);
            for (int r = 0; r < source.rows; ++r) __builtin_memcpy(padded[r], block + r * stride, present);
            block = padded[0];
            stride = F::kBlockBytes;
        }
        for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
            pack_fields<Isa, F>(block + row * stride, stride, row, out);
        }
    }
    prefetcher = ahead;
}

template <class Isa, class F>
void pack_panel(const Panel& source, uint8_t* out) {
    const auto blocks = static_cast<int>(ceil_div(source.cols, F::kBlockCols));
    const int64_t bytes = source.row_bytes * source.rows;
    Prefetcher<Isa> next_panel(source.data + bytes, bytes, blocks);
    pack_blocks<Isa, F>(source, 0, blocks, out, next_panel);
}

}  // namespace moeq::cpu
