#pragma once

#include "cpu/isa/vectors.hpp"
#include "cpu/path.hpp"

namespace moeq::cpu {

/// Where a packed block keeps the unit that `row` had at `offset`.
MOEQ_INLINE constexpr int packed_offset(int offset, int unit_bytes, int row) {
    return offset * kPanelRows + row * unit_bytes;
}

/// A packed block as a format's decoder sees it: one vector of rows, read by the offsets of the source block.
template <class Isa>
struct Lanes {
    using F32 = typename Isa::F32;
    using I32 = typename Isa::I32;
    using U32 = typename Isa::U32;
    using I16 = typename Isa::I16;

    const uint8_t* block;
    int first_row;
    float block_scale = 1;

    MOEQ_INLINE U32 word(int offset) const { return load<U32>(block + packed_offset(offset, 4, first_row)); }
    MOEQ_INLINE I16 half(int offset) const { return load<I16>(block + packed_offset(offset, 2, first_row)); }
    MOEQ_INLINE F32 f16(int offset) const { return Isa::from_f16(half(offset)); }
    MOEQ_INLINE I32 i8(int offset) const {
        return Isa::extend(load<typename Isa::I8>(block + packed_offset(offset, 1, first_row)));
    }

    /// From each byte of a word, `width` bits at bit `from`, moved to bit `to`.
    MOEQ_INLINE U32 bits(int offset, int from, int width, int to = 0) const {
        const U32 moved = from >= to ? Isa::shift_right(word(offset), from - to) : word(offset) << (to - from);
        return moved & (0x01010101U * (((1U << width) - 1) << to));
    }
    MOEQ_INLINE static U32 byte_of(U32 value, int index) { return Isa::shift_right(value, 8 * index) & 255; }
    /// The low four bits of a lane, each moved to bit `to` of its own byte.
    MOEQ_INLINE static U32 spread(U32 value, int to) {
        return ((value & 15) * Isa::opaque(Isa::splat(0x00204081U << to))) & (0x01010101U << to);
    }
    MOEQ_INLINE static U32 map(const uint8_t (&table)[16], U32 indices) { return Isa::map(table, indices); }
    template <int Size>
    MOEQ_INLINE static U32 lookup(const uint32_t (&table)[Size], U32 index) {
        return Isa::lookup(table, index);
    }
    /// The entry that one byte of a word names.
    MOEQ_INLINE U32 lookup_byte(const uint32_t (&table)[256], int offset, int byte) const {
        return Isa::lookup_byte(table, block + packed_offset(offset, 4, first_row), byte);
    }

    MOEQ_INLINE static F32 to_float(auto integers) { return __builtin_convertvector(as<I32>(integers), F32); }
    MOEQ_INLINE static F32 as_float(auto pattern) { return as<F32>(pattern); }
    MOEQ_INLINE static F32 from_f16(I16 halves) { return Isa::from_f16(halves); }
};

}  // namespace moeq::cpu
