#pragma once

// Packing only moves bits, so it loses nothing, adds nothing, and is cheap enough to do on the fly when weights are
// not repacked.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/lanes.hpp"
#include "formats/block.hpp"

namespace moeq::cpu {

inline constexpr int kWindowBytes = 16;
/// Packing these takes about as long as a kernel takes between two ticks, so DRAM is as busy in both.
inline constexpr int kTickBytes = 512;

/// How often the prefetcher ticks while this many blocks are packed.
template <class F>
MOEQ_INLINE int64_t pack_ticks(int64_t blocks) {
    const auto of_chunk = [](int64_t count)
                              MOEQ_INLINE_LAMBDA { return ceil_div(count * F::kBlockBytes * kPanelRows, kTickBytes); };
    return blocks / kChunkBlocks<F> * of_chunk(kChunkBlocks<F>) + of_chunk(blocks % kChunkBlocks<F>);
}

/// 4 x 4 words, in each 128 bits.
template <class Isa>
MOEQ_INLINE void transpose(const typename Isa::U32 (&rows)[4], typename Isa::U32 (&words)[4]) {
    const auto even_low = Isa::zip_low(rows[0], rows[2]), odd_low = Isa::zip_low(rows[1], rows[3]);
    const auto even_high = Isa::zip_high(rows[0], rows[2]), odd_high = Isa::zip_high(rows[1], rows[3]);
    words[0] = Isa::zip_low(even_low, odd_low);
    words[1] = Isa::zip_high(even_low, odd_low);
    words[2] = Isa::zip_low(even_high, odd_high);
    words[3] = Isa::zip_high(even_high, odd_high);
}

/// Loads a window of each lane's row: words[w] gets word w of every row.
template <class Isa>
MOEQ_INLINE void load_transposed(const uint8_t* first_row, int64_t stride, typename Isa::U32 (&words)[4]) {
    typename Isa::U32 rows[4];
    MOEQ_UNROLL
    for (int r = 0; r < 4; ++r) rows[r] = Isa::load_strided(first_row + r * stride, 4 * stride);
    transpose<Isa>(rows, words);
}

/// Packs one block of the rows from `row` on, a field at a time. It reads nothing outside the block.
template <class Isa, class F, int Index = 0, int Begin = 0>
MOEQ_INLINE void pack_fields(const uint8_t* block, int64_t stride, int64_t row, uint8_t* out) {
    if constexpr (Begin < F::kBlockBytes) {
        constexpr int kUnit = F::kFields[Index].unit_bytes;
        constexpr int kEnd = Begin + kUnit * F::kFields[Index].count;
        constexpr int kDealtBits = F::kFields[Index].dealt_bits;
        static_assert(kEnd <= F::kBlockBytes && F::kBlockBytes >= kWindowBytes);
        uint8_t* const first_unit = out + packed_offset(0, kUnit, row);
        // The window starts `early` bytes before those that it packs.
        const auto pack_window = [&](int64_t first, int bytes, int early) MOEQ_INLINE_LAMBDA {
            typename Isa::U32 words[4];
            load_transposed<Isa>(block + first - early, stride, words);
            MOEQ_UNROLL
            for (int at = 0; at < bytes; at += kUnit) {
                auto units = words[(early + at) / 4] >> ((early + at) % 4 * 8);
                uint8_t* to = first_unit + packed_offset(first + at, kUnit, 0);
                if constexpr (kDealtBits != 0) units = format::deal(units, kDealtBits);
                if constexpr (kUnit == 4) store(to, units);
                if constexpr (kUnit == 2) store(to, Isa::low_halves(units));
                if constexpr (kUnit == 1) store(to, Isa::low_bytes(units));
            }
        };
        constexpr int kRest = kEnd - (kEnd - Begin) % kWindowBytes;
#pragma GCC unroll 2
        for (int64_t window = Begin; window < kRest; window += kWindowBytes) pack_window(window, kWindowBytes, 0);
        if constexpr (kRest < kEnd)
            pack_window(kRest, kEnd - kRest, round_up(larger(kRest + kWindowBytes - F::kBlockBytes, 0), kUnit));
        pack_fields<Isa, F, Index + 1, kEnd>(block, stride, row, out);
    }
}

/// The same for a format that regroups its words. The second window ends with the block.
template <class Isa, class F>
MOEQ_INLINE void pack_regrouped(const uint8_t* block, int64_t stride, int64_t row, uint8_t* out) {
    constexpr int kWords = F::kBlockBytes / 4;
    typename Isa::U32 first[4], last[4], source[kWords], packed[kWords] = {};
    load_transposed<Isa>(block, stride, first);
    load_transposed<Isa>(block + F::kBlockBytes - kWindowBytes, stride, last);
    MOEQ_UNROLL
    for (int i = 0; i < kWords; ++i) source[i] = i < 4 ? first[i] : last[i + 4 - kWords];
    F::regroup(source, packed);
    MOEQ_UNROLL
    for (int i = 0; i < kWords; ++i) store(out + packed_offset(4 * i, 4, row), packed[i]);
}

/// Packs up to a chunk of a source panel.
///
/// The rows are first copied side by side if some rows or columns are missing, which become zeros, or if the rows are
/// so far apart that they would all fall in the same cache sets.
template <class Isa, class F>
[[gnu::noinline]] void pack_blocks(const Panel& source, int64_t first, int blocks, uint8_t* out,
                                   Prefetcher& prefetcher) {
    constexpr int kVectorBytes = sizeof(typename Isa::U32), kCollidingBytes = 2048;
    constexpr int kStride = round_up(kChunkBlocks<F> * F::kBlockBytes, kVectorBytes);
    alignas(64) uint8_t copy[kPanelRows * kStride];
    Prefetcher ahead = prefetcher;

    const RowLayout& layout = *source.source;
    const int64_t offset = first * F::kBlockBytes;
    const int64_t bytes = smaller<int64_t>(blocks * F::kBlockBytes, layout.row_bytes - offset);
    const bool whole_blocks = layout.order == Layout::rows && bytes == blocks * F::kBlockBytes;
    const uint8_t* rows = source.data + offset;
    int64_t stride = layout.row_stride;
    if (!whole_blocks || source.rows != kPanelRows || stride % kCollidingBytes == 0) {
        // Whole vectors may run into the next row, but not past the last, and not where zeros are due.
        const int64_t readable = (source.rows - 1) * stride + layout.row_bytes - offset - kStride;
        int row = 0;
        for (; whole_blocks && row < source.rows && row * stride <= readable; ++row) {
            MOEQ_UNROLL
            for (int at = 0; at < kStride; at += kVectorBytes)
                store(copy + row * kStride + at, load<typename Isa::U32>(rows + row * stride + at));
        }
        if (row < kPanelRows) {
            __builtin_memset(copy + row * kStride, 0, (kPanelRows - row) * kStride);
            layout.copy_rows(source.data, row, source.rows - row, offset, bytes, copy + row * kStride, kStride);
        }
        rows = copy;
        stride = kStride;
    }
    int due = 0;
#pragma GCC unroll 1
    for (int64_t row = 0; row < kPanelRows; row += Isa::kLanes) {
        for (int64_t index = 0; index < blocks; ++index) {
            const uint8_t* block = rows + row * stride + index * F::kBlockBytes;
            asm("" : "+r"(block), "+r"(stride));  // or GCC keeps a register for each row and offset
            for (due += F::kBlockBytes * Isa::kLanes; due > 0; due -= kTickBytes) ahead.tick<2>();
            if constexpr (uint8_t* to = out + index * F::kBlockBytes * kPanelRows; F::kRegrouped) {
                pack_regrouped<Isa, F>(block, stride, row, to);
            } else {
                pack_fields<Isa, F>(block, stride, row, to);
            }
        }
    }
    prefetcher.catch_up_with(ahead);
}

template <class Isa, class F>
void pack_panel(const Panel& source, uint8_t* out) {
    constexpr int kMost = kChunkBlocks<F>;
    const auto blocks = static_cast<int>(ceil_div(source.cols, F::kBlockCols));
    const int64_t bytes = source.source_bytes();
    Prefetcher next_panel(source.data + bytes, bytes, pack_ticks<F>(blocks), {});
    for (int first = 0; first < blocks; first += kMost, out += kMost * F::kBlockBytes * kPanelRows) {
        if constexpr (F::kWidened) {
            alignas(64) uint8_t packed[F::Source::kBlockBytes * kPanelRows];
            pack_blocks<Isa, typename F::Source>(source, first, 1, packed, next_panel);
#pragma GCC unroll 1
            for (int row = 0; row < kPanelRows; row += Isa::kLanes) {
                Lanes<Isa> b{packed, row};
                F::widen(b, [&](int offset, auto units) MOEQ_INLINE_LAMBDA {
                    store(out + packed_offset(offset, sizeof units / Isa::kLanes, row), units);
                });
            }
        } else {
            pack_blocks<Isa, F>(source, first, smaller(kMost, blocks - first), out, next_panel);
        }
    }
}

}  // namespace moeq::cpu
