#pragma once

#include "cuda/jobs.hpp"
#include "cuda/kernels/warp.hpp"
#include "formats/int4.hpp"

namespace moeq::cuda {

/// The scales that are stored apart from the codes, of an even row and the next. One load serves both, and nothing
/// branches, so the loads of all a lane's rows are under way together.
class SideRows {
  public:
    MOEQ_DEVICE SideRows(const SideTable& table, const uint8_t* expert, unsigned even_row)
        : table_(table), scales_(start(table.scales, expert, even_row)), zeros_(start(table.zeros, expert, even_row)) {}

    /// Columns past the row's end repeat its last group.
    MOEQ_DEVICE unsigned group_of(unsigned col) const {
        return clamped(uint64_t{col} * table_.inverse >> table_.inverse_shift);
    }
    MOEQ_DEVICE unsigned clamped(unsigned group) const { return smaller<unsigned>(group, table_.groups - 1); }

    MOEQ_DEVICE const uint8_t* find_scale(unsigned odd, unsigned group) const {
        return scales_ + uint64_t{group} * table_.scales.group_bytes + odd * table_.scales.row_bytes;
    }
    MOEQ_DEVICE void fetch_ahead(unsigned group) const { touch(find_scale(0, group) + table_.ahead_bytes); }

    MOEQ_DEVICE float scale(unsigned odd, unsigned group) const { return read(table_.scales, scales_, odd, group); }
    MOEQ_DEVICE float zero(unsigned odd, unsigned group) const {
        return read(table_.zeros, zeros_, odd, group) * SideNumbers::kZeroFactor;
    }
    MOEQ_DEVICE float bias(unsigned odd, unsigned group, float scale) const {
        return read(table_.zeros, zeros_, odd, group) * choose(table_.has_biases, 1, -SideNumbers::kZeroFactor * scale);
    }

  private:
    MOEQ_DEVICE const uint8_t* start(const SideNumbers& numbers, const uint8_t* expert, unsigned row) const {
        constexpr unsigned kTableRows = 32;
        return computed_once(expert + numbers.first + uint64_t{row / kTableRows * table_.groups} * numbers.group_bytes +
                             row % kTableRows * numbers.row_bytes);
    }

    MOEQ_DEVICE static float read(const SideNumbers& numbers, const uint8_t* start, unsigned odd, unsigned group) {
        const uintptr_t address = reinterpret_cast<uintptr_t>(start) + uint64_t{group} * numbers.group_bytes;
        uint32_t words[2];
        read_only(words, address & ~uintptr_t{7});
        const uint32_t selector = numbers.selectors[odd] + static_cast<uint32_t>(address) % 8 * 0x1111;
        const auto top = static_cast<int>(permute_bytes(words[0], words[1], selector));
        const auto& [shift, mask, least_bits, factor, limit] = numbers.widening;
        const float value = as_float(larger((top >> shift) & mask, least_bits)) * factor;
        return choose(fabsf(value) < limit, value, NAN);
    }

    const SideTable& table_;
    const uint8_t* scales_;
    const uint8_t* zeros_;
};

/// The scale and the zero point of one column, where each may have its own. Inlined, this would be most of a kernel.
MOEQ_DEVICE_CALL Pack<float, 2> column_scale(const BankView& bank, const uint8_t* expert, unsigned row, int col) {
    const SideRows side(bank.side, expert, row & ~1U);
    const unsigned group = bank.side.group_index != 0
                               ? at<int32_t>(expert + bank.side.group_index + 4 * smaller(col, bank.cols - 1))
                               : side.group_of(col);
    return {side.scale(row % 2, group), side.zero(row % 2, group)};
}

}  // namespace moeq::cuda
