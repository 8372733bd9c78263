#pragma once

#include <cmath>

#include "cuda/kernels/nibbles.hpp"
#include "cuda/kernels/side_scales.hpp"
#include "formats/fp4.hpp"
#include "formats/fp8.hpp"
#include "formats/k_quants.hpp"

namespace moeq::cuda {

template <class F>
constexpr int group_cols_of() {
    if constexpr (F::kInteger) return F::kGroupCols;
    return kStepCols;
}

/// Whether a scale lasts long enough for sums of integers.
template <class F>
inline constexpr bool kHasIntegerSums = F::kInteger && group_cols_of<F>() >= 16;

/// A panel of one expert.
struct Panel {
    const BankView& bank;
    const uint8_t* expert;
    int index;
    SideRows side;

    /// The banks of a launch have equal tables. Naming the same one lets their panels share work.
    MOEQ_DEVICE Panel(const BankView& bank, const SideTable& table, int place, int index)
        : bank(bank), expert(bank.data + place * bank.place_bytes), index(index), side(table, expert, row()) {}

    MOEQ_DEVICE const uint8_t* tiles() const { return expert + index * bank.panel_bytes; }
    template <class F>
    MOEQ_DEVICE const uint8_t* tile_of(unsigned chunk) const {
        constexpr TileShape kShape = kTile<F>;
        return tiles() + size_t{chunk / kShape.chunks} * kShape.bytes;
    }
    /// The even one of this lane's two rows.
    MOEQ_DEVICE unsigned row() const { return index * kPanelRows + lane_index() / 4 * 2; }
};

/// 32 columns of one row, decoded by the format's own code.
template <class F, Memory Space>
class Step {
  public:
    static constexpr int kGroupCols = group_cols_of<F>(), kGroups = kGroupCols == 16 ? 2 : 1;

    /// Lane 4 g + t has step t of a chunk, in row 2 g + odd of the panel. Scales that are stored apart come out
    /// `side_times` as large.
    MOEQ_DEVICE Step(const Panel& panel, const uint8_t* tile, unsigned chunk, int odd, float side_times = 1)
        : lane_{tile, 8 * odd + lane_index() / 4, 0}, panel_(panel), odd_(odd), chunk_(chunk), t_(lane_index() % 4U) {
        constexpr TileShape kShape = kTile<F>;
        constexpr unsigned kStepsPerItem = kShape.item_cols / kStepCols;
        const unsigned in_tile = chunk % kShape.chunks * 4 + t_;
        lane_.item = in_tile / kStepsPerItem;
        step_ = in_tile % kStepsPerItem;
        if constexpr (F::kSideFactor != 0 && kGroupCols != 1) {
            MOEQ_UNROLL
            for (int group = 0; group < kGroups; ++group) {
                const unsigned index = side_index(group);
                const float times = F::kInteger ? F::kSideFactor * side_times : 1;
                if constexpr (requires { F::bias(lane_, 0, 0); }) {
                    const Pack<float, 2> both = panel.side.scale_and_bias<F>(odd, index, times);
                    lane_.side_scales[group] = both[0];
                    lane_.bias_of_step = both[1];
                } else {
                    lane_.side_scales[group] = panel.side.scale<F>(odd, index, times);
                }
                if (Space == Memory::shared && odd == 1 && group == kGroups - 1) panel.side.fetch_ahead(index);
            }
        }
        if constexpr (requires { F::six_bits(lane_, 0, 0); }) {
            read_six_bit_factors();
        } else if constexpr (kHasIntegerSums<F>) {
            if constexpr (F::kCodebook) F::look_up(lane_, step_);
            MOEQ_UNROLL
            for (int group = 0; group < kGroups; ++group) {
                scales[group] = F::scale(lane_, step_, group);
                if constexpr (F::kZero == format::kHasBias) biases[group] = F::bias(lane_, step_, group);
            }
        } else {
            scales[0] = F::kSideFactor != 0 ? lane_.side_scales[0] : 1;
        }
    }

    /// For an integer format, weight = scale * (code - kZero) or scale * code + bias. Otherwise it is scale * value.
    float scales[kGroups] = {};
    float biases[kGroups] = {};

    /// For format::NVFP4: the scales of both groups, a byte each. A tile starts with those, in the order of the lanes.
    MOEQ_DEVICE uint32_t scale_codes() const {
        return at<uint16_t>(lane_.tile + 2 * (lane_index() + odd_ * kWarpLanes));
    }

    MOEQ_DEVICE uint32_t codes(int quad) const {
        if constexpr (kMapsNibbles<F>) {
            return nibbles(quad).template codes<F::kCodes, F::kZero>();
        } else {
            return F::codes(lane_, step_, quad);
        }
    }
    MOEQ_DEVICE Nibbles nibbles(int quad) const {
        NibbleLane<F, Space> lane{lane_};
        if constexpr (std::is_same_v<F, format::Q4_K>) {
            // Each two steps of Q4_K are laid out like the first two. The compiler would not find this one sum.
            lane.tile += chunk_ % 2 * kPanelRows * kChunkCols / 2 + t_ / 2 * kStepCols;
            return format::layered_quad(lane, F::kNibbles, kStepCols, 4, t_ % 2, quad);
        } else if constexpr (std::is_same_v<F, format::NVFP4>) {
            // Likewise, a row's four steps follow each other.
            lane.tile += t_ * kStepCols / 2;
            lane.item = 0;
            return F::codes(lane, 0, quad);
        } else {
            return F::codes(lane, step_, quad);
        }
    }

    /// Word `index` of a float format's step.
    MOEQ_DEVICE uint32_t raw_word(int index) const { return raw_word_of(lane_, index); }
    MOEQ_DEVICE static uint32_t raw_word_of(const Lane<F, Space>& lane, int index) {
        constexpr TileShape kShape = kTile<F>;
        constexpr int kStepBytes = kShape.blocks_per_item * F::kBlockBytes;
        uint32_t words[4];
        load_words<Space>(words, lane.tile + kShape.offset(0, kStepBytes, lane.position, lane.item, index / 4 * 16));
        return words[index % 4];
    }

    /// Of a format without integer sums, before `scales[0]`.
    MOEQ_DEVICE Quad values(int quad) const {
        Quad values;
        if constexpr (std::is_same_v<F, format::FP8>) {
            // The GPU converts these itself.
            from_e4m3_pair(raw_word(quad), values[0], values[1]);
            from_e4m3_pair(raw_word(quad) >> 16, values[2], values[3]);
        } else {
            MOEQ_UNROLL
            for (int i = 0; i < 4; ++i) values[i] = value(4 * quad + i);
        }
        return values;
    }

    /// The weights as their format defines them.
    MOEQ_DEVICE Quad exact_weights(int quad) const {
        if constexpr (kHasIntegerSums<F>) {
            const int group = 4 * quad / kGroupCols;
            Quad weights;
            MOEQ_UNROLL
            for (int i = 0; i < 4; ++i) {
                const float level = as_float(permute_bytes(codes(quad), 0x4B000000, 0x7440 | i)) - 0x1p23F;
                weights[i] = F::kZero == format::kHasBias ? fmaf(scales[group], level, biases[group])
                                                          : scales[group] * (level - F::kZero);
            }
            return weights;
        } else {
            Quad weights = values(quad);
            MOEQ_UNROLL
            for (int i = 0; i < 4; ++i) weights[i] *= kGroupCols == 1 ? 1 : scales[0];
            return weights;
        }
    }

  private:
    MOEQ_DEVICE unsigned first_col() const { return chunk_ * kChunkCols + t_ * kStepCols; }

    MOEQ_DEVICE unsigned side_index(int group) const {
        constexpr bool kIsFixed = !F::kSideScales.adjustable && F::kSideScales.cols == kGroupCols;
        return kIsFixed ? panel_.side.clamped((4 * chunk_ + t_) * kGroups + group)
                        : panel_.side.group_of(first_col() + group * kGroupCols);
    }

    /// format::ScaleMinQuant's own code unpacks four steps at once. A lane wants one, so it reads only those bytes.
    MOEQ_DEVICE void read_six_bit_factors() {
        const uint8_t* bytes = lane_.short_field(4, 12) + t_;
        const unsigned late = chunk_ % 2;
        // The scale is put together in byte 0, and the min in byte 2.
        const uint32_t tops = (bytes[0] + bytes[4] * 0x10000U) >> (2 * late), nibbles = bytes[8] * (late * 0x1001);
        const uint32_t numbers = select_bits(0x003F003F + late * 0x00B100B1, tops, nibbles);
        const uint32_t units = at<uint32_t>(lane_.tile + (lane_index() & ~3) + odd_ * 8 * 4);  // 4 * position
        scales[0] = from_f16(units) * from_byte(numbers);
        biases[0] = -from_f16(units >> 16) * static_cast<float>(numbers >> 16);
    }

    MOEQ_DEVICE float value(int col) const {
        if constexpr (F::kInteger) {
            const auto side = column_scale(panel_.bank, panel_.expert, panel_.row() + odd_, first_col() + col);
            return side[0] * (static_cast<float>(Lane<F, Space>::byte_of(codes(col / 4), col % 4)) - side[1]);
        } else {
            Lane<F, Space> block = lane_;
            block.block = col / F::kBlockCols;
            return F::value(block, col % F::kBlockCols);
        }
    }

    Lane<F, Space> lane_;
    const Panel& panel_;
    unsigned odd_;
    unsigned chunk_;
    unsigned t_;
    unsigned step_;
};

}  // namespace moeq::cuda
