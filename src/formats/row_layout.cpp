#include "formats/row_layout.hpp"

#include <algorithm>
#include <cstring>

#include "support/arithmetic.hpp"

namespace moeq {
namespace {

/// `Size` is the unit's bytes, or 0 if they are not a constant.
template <int Size>
void transpose(const RowLayout layout, const uint8_t* from, int64_t rows, int64_t units, uint8_t* out,
               int64_t out_stride) {
    const int size = Size != 0 ? Size : layout.unit_bytes;
    for (int64_t unit = 0; unit < units; ++unit, from += layout.col_stride, out += size) {
        __builtin_prefetch(from + 16 * layout.col_stride);
        for (int64_t r = 0; r < rows; ++r) std::memcpy(out + r * out_stride, from + r * layout.row_stride, size);
    }
}

/// Transposes 8 x 8 nibbles, by exchanging ever smaller squares.
void transpose_nibbles(uint32_t (&words)[8]) {
    MOEQ_UNROLL
    for (int half = 4; half > 0; half /= 2) {
        const uint32_t low_side = 0xFFFFFFFFU / ((1U << (4 * half)) + 1);
        MOEQ_UNROLL
        for (int i = 0; i < 8; ++i) {
            if ((i & half) != 0) continue;
            const uint32_t differing = ((words[i] >> (4 * half)) ^ words[i + half]) & low_side;
            words[i + half] ^= differing;
            words[i] ^= differing << (4 * half);
        }
    }
}

void transpose_awq(const RowLayout layout, const uint8_t* from, int64_t first_row, int64_t rows, int64_t units,
                   uint8_t* out, int64_t out_stride) {
    for (int64_t unit = 0; unit < units; ++unit, from += 8 * layout.col_stride, out += 4) {
        for (int64_t eight = first_row / 8 * 8; eight < first_row + rows; eight += 8) {
            uint32_t words[8];
            for (int c = 0; c < 8; ++c)
                words[c] = load<uint32_t>(from + c * layout.col_stride + layout.row_offset(eight));
            transpose_nibbles(words);
            for (int64_t r = std::max(eight, first_row); r < std::min(eight + 8, first_row + rows); ++r) {
                store(out + (r - first_row) * out_stride, words[r % 2 * 4 + r % 8 / 2]);
            }
        }
    }
}

}  // namespace

RowLayout::RowLayout(const Weights& weights)
    : order(weights.layout),
      unit_bytes(weights.format.block_bytes()),
      row_bytes(weights.format.row_bytes(weights.shape.cols)) {
    const bool by_rows = order == Layout::rows;
    const int64_t rows = order == Layout::awq ? weights.shape.rows / 8 : weights.shape.rows;
    const int64_t cols = order == Layout::awq ? weights.shape.cols : row_bytes / unit_bytes;
    row_stride = weights.row_stride != 0 ? weights.row_stride : (by_rows ? row_bytes : unit_bytes);
    col_stride = weights.col_stride != 0 ? weights.col_stride : (by_rows ? unit_bytes : rows * row_stride);
    extent = (rows - 1) * row_stride + (cols - 1) * col_stride + unit_bytes;
    expert_stride =
        weights.expert_stride != 0 ? weights.expert_stride : (by_rows ? rows * row_stride : cols * col_stride);
}

void RowLayout::copy_rows(const uint8_t* matrix, int64_t first_row, int64_t rows, int64_t offset, int64_t bytes,
                          uint8_t* out, int64_t out_stride) const {
    const int64_t units = bytes / unit_bytes;
    if (order == Layout::awq) {
        return transpose_awq(*this, matrix + 2 * offset * col_stride, first_row, rows, units, out, out_stride);
    }
    const uint8_t* from = matrix + first_row * row_stride + offset / unit_bytes * col_stride;
    if (order == Layout::rows) {
        for (int64_t r = 0; r < rows; ++r) std::memcpy(out + r * out_stride, from + r * row_stride, bytes);
        return;
    }
    switch (unit_bytes) {
        case 1: return transpose<1>(*this, from, rows, units, out, out_stride);
        case 2: return transpose<2>(*this, from, rows, units, out, out_stride);
        case 4: return transpose<4>(*this, from, rows, units, out, out_stride);
        default: return transpose<0>(*this, from, rows, units, out, out_stride);
    }
}

}  // namespace moeq
