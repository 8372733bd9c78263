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
        : table_(table), scales_(table, table.scales, expert, even_row), zeros_(table, table.zeros, expert, even_row) {}

    /// Columns past the row's end repeat its last group.
    MOEQ_DEVICE unsigned group_of(unsigned col) const {
        return clamped(uint64_t{col} * table_.inverse >> table_.inverse_shift);
    }
    MOEQ_DEVICE unsigned clamped(unsigned group) const { return smaller<unsigned>(group, table_.groups - 1); }

    /// Of a table that has a byte for each row.
    MOEQ_DEVICE uint8_t scale_byte(unsigned odd, unsigned group) const {
        return scales_.load_of(group)[scales_.selectors[0] % 8 + odd];
    }
    MOEQ_DEVICE void fetch_ahead(unsigned group) const { touch(scales_.load_of(group) + table_.ahead_bytes); }

    /// `times` is a power of two up to 128, and costs nothing.
    template <class F>
    MOEQ_DEVICE float scale(unsigned odd, unsigned group, float times = 1) const {
        const Number scale = read_scale<F>(odd, group, times);
        return choose(scale.is_finite, scale.value, NAN);
    }
    /// `times` applies to the scale alone.
    template <class F>
    MOEQ_DEVICE Pack<float, 2> scale_and_bias(unsigned odd, unsigned group, float times) const {
        const Number stored = read_scale<F>(odd, group, times), zero = read_zero<F>(odd, group);
        const float scale = choose(stored.is_finite & zero.is_finite, stored.value, NAN);
        return {scale, zero.value * fmaf(table_.bias_by_scale / times, scale, table_.bias_as_stored)};
    }
    template <class F>
    MOEQ_DEVICE float zero_point(unsigned odd, unsigned group) const {
        return read_zero<F>(odd, group).value * SideNumbers::kZeroFactor;
    }

  private:
    struct Number {
        float value;
        bool is_finite;

        MOEQ_DEVICE Number(uint32_t bits, const Widening& widening, float times)
            : value(as_float(bits) * (widening.factor * times)), is_finite(fabsf(value) < widening.limit * times) {}
    };

    /// Where a lane's numbers are, in loads of 8 bytes.
    struct Place {
        const SideNumbers& numbers;
        const uint8_t* first_load;
        uint32_t selectors[2];

        MOEQ_DEVICE Place(const SideTable& table, const SideNumbers& numbers, const uint8_t* expert, unsigned row)
            : numbers(numbers) {
            constexpr unsigned kTableRows = 32;
            first_load =
                computed_once(expert + numbers.first + uint64_t{row / kTableRows * table.groups} * numbers.group_bytes +
                              (row % kTableRows * numbers.row_bytes & ~7U));
            MOEQ_UNROLL
            for (int odd = 0; odd < 2; ++odd)
                selectors[odd] = computed_once(numbers.selectors[odd] + row % 8 * numbers.row_bytes % 8 * 0x1111);
        }
        MOEQ_DEVICE const uint8_t* load_of(unsigned group) const {
            return first_load + uint64_t{group} * numbers.group_bytes;
        }
        /// Shifted for `Widening::mask`.
        template <class F>
        MOEQ_DEVICE uint32_t bits(unsigned odd, unsigned group) const {
            // Groups that have a number for each row are a multiple of 8 bytes apart.
            constexpr unsigned kLoose = format::may_share_scales(F::kBlockCols, F::kBlockBytes) ? 7 : 0;
            const auto address = reinterpret_cast<uintptr_t>(load_of(group));
            uint32_t words[2];
            read_only(words, address & ~uintptr_t{kLoose});
            const uint32_t selector =
                (odd == 0 ? selectors[0] : selectors[1]) + (static_cast<uint32_t>(address) & kLoose) * 0x1111;
            return static_cast<int>(permute_bytes(words[0], words[1], selector)) >> numbers.widening.shift;
        }
    };

    template <class F>
    MOEQ_DEVICE Number read_scale(unsigned odd, unsigned group, float times) const {
        const Widening& widening = table_.scales.widening;
        return {larger(scales_.bits<F>(odd, group) & widening.mask, widening.least_bits), widening, times};
    }
    /// Only a table that is not stored has least bits here, and it has no mask.
    template <class F>
    MOEQ_DEVICE Number read_zero(unsigned odd, unsigned group) const {
        const Widening& widening = table_.zeros.widening;
        return {mask_and_set(zeros_.bits<F>(odd, group), widening.mask, widening.least_bits), widening, 1};
    }

    const SideTable& table_;
    Place scales_;
    Place zeros_;
};

/// The scale and the zero point of one column, where each may have its own. Inlined, this would be most of a kernel.
MOEQ_DEVICE_CALL Pack<float, 2> column_scale(const BankView& bank, const uint8_t* expert, unsigned row, int col) {
    const SideRows side(bank.side, expert, row & ~1U);
    const unsigned group = bank.side.group_index != 0
                               ? at<int32_t>(expert + bank.side.group_index + 4 * smaller(col, bank.cols - 1))
                               : side.group_of(col);
    return {side.scale<format::Int4>(row % 2, group), side.zero_point<format::Int4>(row % 2, group)};
}

}  // namespace moeq::cuda
