#pragma once

#include "cuda/jobs.hpp"
#include "cuda/kernels/warp.hpp"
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
        return smaller<unsigned>(col / static_cast<unsigned>(table.group_cols), table.groups - 1);
    }
    MOEQ_DEVICE int64_t index(unsigned group, int rows) const {
        return (int64_t{row / kTableRows} * table.groups + group) * rows + (row & (rows - 1));
    }
    MOEQ_DEVICE uint32_t byte(unsigned group) const { return expert[table.scales + index(group, table.rows)]; }

    MOEQ_DEVICE float scale(unsigned group) const {
        if (table.scales == 0) return 1;
        const int64_t element = index(group, table.rows);
        if (table.type == ScaleType::f32) return at<float>(expert + table.scales + 4 * element);
        if (table.type == ScaleType::e8m0) return e8m0_to_f32(byte(group));
        if (table.type == ScaleType::e4m3) {
            float value, unused;
            from_e4m3_pair(byte(group), value, unused);
            return value;
        }
        const uint32_t half = at<uint16_t>(expert + table.scales + 2 * element);
        return table.type == ScaleType::f16 ? from_f16(half) : as_float(half << 16);
    }
    MOEQ_DEVICE float zero(unsigned group) const {
        return table.zeros != 0 ? static_cast<float>(expert[table.zeros + index(group, kTableRows)]) : 8;
    }
};

/// The scale and the zero point of one column, where each may have its own. Inlined, this would be most of a kernel.
MOEQ_DEVICE_CALL Pack<float, 2> column_scale(const BankView& bank, const uint8_t* expert, int row, int col) {
    const SideRow side{bank.side, expert, static_cast<unsigned>(row)};
    const unsigned group = bank.side.group_index != 0
                               ? at<int32_t>(expert + bank.side.group_index + 4 * smaller(col, bank.cols - 1))
                               : side.group_of(col);
    return {side.scale(group), side.zero(group)};
}

}  // namespace moeq::cuda
