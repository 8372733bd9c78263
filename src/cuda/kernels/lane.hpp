#pragma once

#include <type_traits>

#include "cuda/kernels/warp.hpp"
#include "formats/block.hpp"

namespace moeq::cuda {

template <class F>
inline constexpr TileShape kTile{F::kBlockCols, F::kBlockBytes};

/// A format's table, where kernels can read it.
template <class T, int Size>
struct TableCopy {
    T values[Size] = {};

    constexpr explicit TableCopy(const T (&table)[Size]) {
        for (int i = 0; i < Size; ++i) values[i] = table[i];
    }
};

template <const auto& Table>
MOEQ_DEVICE_TABLE decltype(TableCopy(Table)) kOnDevice = TableCopy(Table);

template <const uint8_t (&Table)[16], int Word>
inline constexpr uint32_t kTableWord =
    Table[4 * Word] | Table[4 * Word + 1] << 8 | Table[4 * Word + 2] << 16 | uint32_t{Table[4 * Word + 3]} << 24;

/// How wide a load may be. Loads of one piece merge, so a wide one pays where a step reads all of it.
enum class LoadWidth { narrow, share_of_step, sixteen_bytes };

/// One row's item of a tile as a format's decoder sees it, read by the offsets of the source block.
template <class F, Memory Space>
struct Lane {
    const uint8_t* tile;
    int position;
    int item;
    int block = 0;  ///< Within the item.
    float side_scales[2] = {};
    float bias_of_step = 0;
    uint32_t entries[4] = {};  ///< For a codebook format to keep a step's levels in.

    /// Whether a field of this unit follows field `index`.
    static constexpr bool has_later(int index, int unit) {
        for (int i = index + 1; i < static_cast<int>(std::extent_v<decltype(F::kFields)>); ++i) {
            if (F::kFields[i].unit_bytes == unit && F::kFields[i].count != 0) return true;
        }
        return false;
    }

    /// Finds the field that holds `offset`, and reads `further` bytes on in it. The compiler knows each offset's range,
    /// so no comparison remains.
    template <class T, LoadWidth Width = LoadWidth::share_of_step, int Index = 0, int Begin = 0>
    MOEQ_DEVICE T read(int offset, int further = 0) const {
        constexpr format::Field kField = F::kFields[Index];
        constexpr int kSize = kField.unit_bytes * kField.count;
        if constexpr (kField.unit_bytes != sizeof(T) || kSize == 0) {
            return read<T, Width, Index + 1, Begin + kSize>(offset, further);
        } else {
            if constexpr (constexpr bool kMore = has_later(Index, sizeof(T)); kMore) {
                if (offset >= Begin + kSize) return read<T, Width, Index + 1, Begin + kSize>(offset, further);
            }
            constexpr TileShape kShape = kTile<F>;
            constexpr int kItemBytes = kSize * kShape.blocks_per_item;
            const auto address = [&](int byte) {
                return tile + kShape.offset(Begin * kShape.blocks_per_item, kItemBytes, position, item, byte);
            };
            const int byte = block * kSize + offset - Begin + further;
            constexpr int kStepBytes =
                Width == LoadWidth::sixteen_bytes && kSize % 16 == 0 ? 16 : kItemBytes * kStepCols / kShape.item_cols;
            if constexpr (Width != LoadWidth::narrow && kStepBytes % 8 == 0 && kStepBytes != 0) {
                constexpr int kPieceBytes = smaller(kStepBytes, 16);
                const int in_piece = byte & (kPieceBytes - 1);
                uint32_t words[kPieceBytes / 4];
                load_words<Space>(words, address(byte - in_piece));
                uint32_t word = words[0];
                MOEQ_UNROLL
                for (int i = 1; i < kPieceBytes / 4; ++i) word = in_piece / 4 == i ? words[i] : word;
                return word >> (in_piece % 4 * 8);
            } else {
                return at<T>(address(byte));
            }
        }
    }

    /// A field that the tile does not cut.
    MOEQ_DEVICE const uint8_t* short_field(int begin, int size) const {
        constexpr TileShape kShape = kTile<F>;
        return tile + kShape.offset(begin, size, position, item, 0);
    }

    MOEQ_DEVICE uint32_t word(int offset) const { return read<uint32_t>(offset); }
    MOEQ_DEVICE float f16(int offset) const { return from_f16(read<uint16_t>(offset)); }
    MOEQ_DEVICE int i16(int offset) const { return read<int16_t>(offset); }
    MOEQ_DEVICE int i8(int offset) const { return read<int8_t>(offset); }
    MOEQ_DEVICE float side_scale(int group) const { return side_scales[group]; }
    MOEQ_DEVICE float side_bias(int /*group*/) const { return bias_of_step; }

    /// From each byte of a word, `width` bits at bit `from`, moved to bit `to`: one rotation and a mask.
    MOEQ_DEVICE uint32_t bits(int offset, int from, int width, int to = 0) const {
        return move_bits(word(offset), from, width, to);
    }
    MOEQ_DEVICE uint32_t run_bits(int offset, int run_offset, int from, int width, int to) const {
        return move_bits(read<uint32_t, LoadWidth::sixteen_bytes>(offset, run_offset), from, width, to);
    }
    MOEQ_DEVICE static uint32_t move_bits(uint32_t value, int from, int width, int to) {
        const uint32_t moved = to == 0 ? value >> from : value >> ((from - to) & 31) | value << ((to - from) & 31);
        return moved & 0x01010101U * (((1U << width) - 1) << to);
    }
    MOEQ_DEVICE uint32_t bit_field(int offset, unsigned index, int width) const {
        return (read<uint32_t>(offset, index * width / 32 * 4) >> (index * width % 32)) & ((1U << width) - 1);
    }
    MOEQ_DEVICE static uint32_t shift_right(uint32_t value, int count) { return value >> count; }
    MOEQ_DEVICE static uint32_t byte_of(uint32_t value, int index) { return permute_bytes(value, 0, 0x4440 | index); }
    /// For halves whose low bytes are zero.
    MOEQ_DEVICE static uint32_t low_products(uint32_t halves, uint32_t factor) {
        return ((halves >> 8) * factor << 8) & 0xFF00FF00;
    }
    MOEQ_DEVICE static uint32_t high_products(uint32_t halves, uint32_t factor) {
        return ((halves >> 8) * factor >> 8) & 0x00FF00FF;
    }

    /// Looks each byte up in both halves of the table, and lets its bit 3 choose.
    template <const uint8_t (&Table)[16]>
    MOEQ_DEVICE static uint32_t map(uint32_t indices) {
        const uint32_t low_bits = indices & 0x07070707;
        const uint32_t selector = permute_bytes(low_bits + (low_bits >> 4), 0, 0x20);
        const uint32_t low = permute_bytes(in_register(kTableWord<Table, 0>), kTableWord<Table, 1>, selector);
        const uint32_t high = permute_bytes(in_register(kTableWord<Table, 2>), kTableWord<Table, 3>, selector);
        const uint32_t is_high = permute_bytes(indices * 16, 0, 0xBA98);
        return (high & is_high) | (low & ~is_high);
    }
    template <const auto& Table>
    MOEQ_DEVICE static uint32_t lookup(uint32_t index) {
        return kOnDevice<Table>.values[index % std::extent_v<std::remove_reference_t<decltype(Table)>>];
    }
    template <const auto& Table>
    MOEQ_DEVICE static uint32_t lookup_pair(uint32_t indices) {
        return permute_bytes(lookup<Table>(indices), lookup<Table>(indices >> 16), 0x5410);
    }

    MOEQ_DEVICE static float to_float(int value) { return static_cast<float>(value); }
    MOEQ_DEVICE static float as_float(uint32_t pattern) { return cuda::as_float(pattern); }
    MOEQ_DEVICE static uint32_t as_word(int value) { return value; }
    MOEQ_DEVICE static uint32_t low_halves(uint32_t value) { return value; }
    MOEQ_DEVICE static float from_f16(uint32_t half) { return cuda::from_f16(half); }
    /// The low 7 bits as E4M3 with no NaN, times 2^power.
    MOEQ_DEVICE static float e4m3_magnitude(int code, int power) {
        return from_f16((code & 0x7F) << 7) * as_float((127 + 8 + power) << 23);
    }
};

}  // namespace moeq::cuda
