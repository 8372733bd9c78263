#pragma once

#include "cuda/jobs.hpp"
#include "cuda/kernels/warp.hpp"
#include "formats/int4.hpp"
#include "formats/scalars.hpp"

namespace moeq::cuda {

/// The scales of one row that are stored apart from its codes.
struct SideRow {
    static constexpr unsigned kTableRows = 32;

    const SideTable& table;
    const uint8_t* expert;
    unsigned row;

    /// Columns past the row's end repeat its last group.
    MOEQ_DEVICE unsigned group_of(unsigned col) const {
        return smaller<unsigned>(uint64_t{col} * table.inverse >> table.inverse_shift, table.groups - 1);
    }
    /// In a table of this many rows, whose elements have `size` bytes.
    MOEQ_DEVICE const uint8_t* find(int64_t first, unsigned group, unsigned rows, unsigned size) const {
        const uint8_t* of_row =
            expert + first + (uint64_t{row / kTableRows} * table.groups * rows + (row & (rows - 1))) * size;
        return of_row + uint64_t{group} * (rows * size);
    }
    MOEQ_DEVICE const uint8_t* find_scale(unsigned group) const {
        return find(table.scales, group, table.rows, table.scale_bytes);
    }
    MOEQ_DEVICE void fetch_ahead(unsigned group) const { touch(find_scale(group) + table.ahead_bytes); }

    MOEQ_DEVICE float scale(unsigned group) const { return read(find_scale(group)); }
    /// With no branch, so that the loads of all a lane's rows are under way together.
    MOEQ_DEVICE float read(const uint8_t* address) const {
        const unsigned in_word = reinterpret_cast<uintptr_t>(address) % 4;
        const uint32_t bits = read_only(address - in_word) >> (8 * in_word);
        float e4m3, unused;
        from_e4m3_pair(bits, e4m3, unused);
        const float of_byte = choose(table.type == ScaleType::e8m0, e8m0_to_f32(bits), e4m3);
        const float of_half = choose(table.type == ScaleType::f16, from_f16(bits), as_float(bits << 16));
        const float of_more =
            choose(table.scale_bytes == 2, of_half, choose(table.scale_bytes == 4, as_float(bits), 1));
        return choose(table.scale_bytes == 1, of_byte, of_more);
    }
    MOEQ_DEVICE float zero(unsigned group, int usual) const {
        return static_cast<float>(table.zeros != 0 ? *find(table.zeros, group, kTableRows, 1) : usual);
    }
    MOEQ_DEVICE float bias(unsigned group, float scale, int usual_zero) const {
        if (table.zero_bytes > 1) return read(find(table.zeros, group, kTableRows, table.zero_bytes));
        return -zero(group, usual_zero) * scale;
    }
};

/// The scale and the zero point of one column, where each may have its own. Inlined, this would be most of a kernel.
MOEQ_DEVICE_CALL Pack<float, 2> column_scale(const BankView& bank, const uint8_t* expert, int row, int col) {
    const SideRow side{bank.side, expert, static_cast<unsigned>(row)};
    const unsigned group = bank.side.group_index != 0
                               ? at<int32_t>(expert + bank.side.group_index + 4 * smaller(col, bank.cols - 1))
                               : side.group_of(col);
    return {side.scale(group), side.zero(group, format::Int4::kZero)};
}

}  // namespace moeq::cuda
