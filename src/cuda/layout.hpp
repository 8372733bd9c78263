#pragma once

// How weights and tokens lie in device memory.
//
// Kernels move along rows a chunk of 128 columns at a time. A warp takes a panel of 16 rows: lane 4 g + t decodes step
// t of the chunk, 32 columns, for rows 2 g and 2 g + 1. So a lane reads a step's codes and scales once, with wide
// loads. A matrix instruction wants the columns dealt among lanes in another order, but a sum does not care for order,
// so the tokens are stored with their columns in the order that the weights come out.

#include <cstdint>

#include "moeq/options.hpp"
#include "support/arithmetic.hpp"

namespace moeq::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kStepCols = 32;
inline constexpr int kChunkCols = 128;
inline constexpr int kPanelRows = 16;

/// A panel is a row of tiles, each a chunk or a block wide. A tile holds the format's fields one after another, each
/// for all its rows and items. An item is a step, or a block if that is wider.
struct TileShape {
    int cols;
    int chunks;
    int item_cols;
    int items;
    int blocks_per_item;
    int bytes;

    MOEQ_SHARED constexpr TileShape(int block_cols, int block_bytes)
        : cols(larger(kChunkCols, block_cols)),
          chunks(cols / kChunkCols),
          item_cols(larger(kStepCols, block_cols)),
          items(cols / item_cols),
          blocks_per_item(item_cols / block_cols),
          bytes(kPanelRows * cols / block_cols * block_bytes) {}

    /// Where byte `at` of a field goes, for a field of `size` bytes that starts at `begin` of an item. A long field is
    /// cut so that a row has 64 bytes together, and the lanes that load at once then use different banks.
    MOEQ_INLINE constexpr int offset(int begin, int size, int position, int item, int at) const {
        const int piece = 64 / items;
        if (size % piece != 0) return kPanelRows * items * begin + (position * items + item) * size + at;
        return kPanelRows * items * (begin + (at & -piece)) + (position * items + item) * piece + (at & (piece - 1));
    }
};

/// Even rows come first in a tile, so that a lane's two results are neighbours.
MOEQ_INLINE constexpr int position_of_row(int row) { return row % 2 * 8 + row / 2; }

/// Tokens are stored in groups of this many rows, and each expert's rows start a group.
inline constexpr int kGroupRows = 8;
/// Tensor cores read lines of 128 bytes, 8 rows together, in which 16-byte piece p of row r is at place p ^ r.
inline constexpr int kLineBytes = 128;
inline constexpr int kLineGroupBytes = kGroupRows * kLineBytes;

/// The type that tokens are held in for a product.
enum class Held { f32, bf16, int8, fp8, mxfp4, nvfp4 };

/// Codes are [chunk][group][line][row][128 bytes], and scales [chunk][row][bytes]. FP4 fills half of its line, and
/// f32 is plain: [chunk][row][128 floats].
struct TokenShape {
    int code_bytes;
    int scale_bytes;
};

MOEQ_INLINE constexpr TokenShape token_shape(Held held) {
    switch (held) {
        case Held::f32: return {4 * kChunkCols, 0};
        case Held::bf16: return {2 * kLineBytes, 0};
        case Held::int8: return {kLineBytes, 32};
        case Held::nvfp4: return {kLineBytes, 8};
        default: return {kLineBytes, 4};
    }
}

/// What goes with a step of a token in int8.
struct alignas(8) Int8Step {
    /// A scale keeps only these, so that three times it is exact.
    static constexpr uint32_t kScaleBits = ~3U;

    float scale;
    /// Of the codes of each 16 columns, as two int16.
    uint32_t half_sums;
};

/// Those of a chunk are [group][step][row].
MOEQ_INLINE constexpr int int8_step_offset(int row, int step) {
    return ((row / kGroupRows * (kChunkCols / kStepCols) + step) * kGroupRows + row % kGroupRows) * sizeof(Int8Step);
}

MOEQ_INLINE constexpr int swizzled(int row, int byte) { return row * kLineBytes + (byte ^ (row * 16)); }

}  // namespace moeq::cuda
