#pragma once

#include <cmath>

#include "cuda/kernels/nibbles.hpp"
#include "cuda/kernels/side_scales.hpp"
#include "formats/fp8.hpp"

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

    MOEQ_DEVICE Panel(const BankView& bank, int place, int index)
        : bank(bank), expert(bank.data + place * bank.place_bytes), index(index) {}

    MOEQ_DEVICE const uint8_t* tiles() const { return expert + index * bank.panel_bytes; }
    template <class F>
    MOEQ_DEVICE const uint8_t* tile_of(unsigned chunk) const {
        constexpr TileShape kShape = kTile<F>;
        return tiles() + size_t{chunk / kShape.chunks} * kShape.bytes;
    }
    /// Of row 2 * pair + odd.
    MOEQ_DEVICE SideRow side(int pair, int odd) const {
        return {bank.side, expert, static_cast<unsigned>(index * kPanelRows + 2 * pair + odd)};
    }
};

/// 32 columns of one row, decoded by the format's own code.
template <class F, Memory Space>
class Step {
  public:
    static constexpr int kGroupCols = group_cols_of<F>(), kGroups = kGroupCols == 16 ? 2 : 1;

    /// Step t of a chunk, in row 2 * pair + odd of the panel.
    MOEQ_DEVICE Step(const Panel& panel, const uint8_t* tile, unsigned chunk, int pair, int odd, unsigned t)
        : lane_{tile, 8 * odd + pair, 0},
          panel_(panel),
          side_(panel.side(pair, odd)),
          col_(chunk * kChunkCols + t * kStepCols) {
        constexpr TileShape kShape = kTile<F>;
        constexpr unsigned kStepsPerItem = kShape.item_cols / kStepCols;
        const unsigned in_tile = chunk % kShape.chunks * 4 + t % 4;
        lane_.item = in_tile / kStepsPerItem;
        step_ = in_tile % kStepsPerItem;
        if constexpr (F::kSideFactor != 0 && kGroupCols != 1) {
            MOEQ_UNROLL
            for (int group = 0; group < kGroups; ++group) {
                const unsigned index = side_.group_of(col_ + group * kGroupCols);
                if (Space == Memory::shared && odd == 0 && group == 0) side_.fetch_ahead(index);
                lane_.side_scales[group] = side_.scale(index) * (F::kInteger ? F::kSideFactor : 1);
                if constexpr (requires { F::bias(lane_, 0, 0); })
                    lane_.bias_of_step = side_.bias(index, lane_.side_scales[group], F::kSideScales.usual_zero);
            }
        }
        if constexpr (requires { F::six_bits(lane_, 0, 0); }) {
            read_six_bit_factors(chunk % 2 != 0, t);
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

    MOEQ_DEVICE uint32_t codes(int quad) const {
        if constexpr (kMapsNibbles<F>) {
            return nibbles(quad).template codes<F::kCodes>();
        } else {
            return F::codes(lane_, step_, quad);
        }
    }
    /// Of a format that maps them, or of Q4_K.
    MOEQ_DEVICE Nibbles nibbles(int quad) const {
        const NibbleLane<F, Space> lane{lane_};
        if constexpr (kMapsNibbles<F>) {
            return F::codes(lane, step_, quad);
        } else {
            return format::layered_quad(lane, F::kNibbles, kStepCols, 4, step_, quad);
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
    /// format::ScaleMinQuant's own code unpacks four steps at once. A lane wants one, so it reads only those bytes.
    MOEQ_DEVICE void read_six_bit_factors(bool is_late, unsigned t) {
        const uint8_t* bytes = lane_.short_field(4, 12) + t;
        const auto six_bits = [&](int which) {
            const uint32_t nibble = which == 0 ? bytes[8] & (is_late ? 15 : 0) : bytes[8] >> (is_late ? 4 : 8);
            const uint32_t number = mask_and_set(bytes[4 * which] >> (is_late ? 2 : 0), is_late ? 48 : 63, nibble);
            return static_cast<float>(static_cast<int>(number));
        };
        const uint32_t units = at<uint32_t>(lane_.short_field(0, 4));
        scales[0] = from_f16(units) * six_bits(F::kScale);
        biases[0] = -from_f16(units >> 16) * six_bits(F::kMin);
    }

    MOEQ_DEVICE float value(int col) const {
        if constexpr (F::kInteger) {
            const auto side = column_scale(panel_.bank, panel_.expert, side_.row, col_ + col);
            return side[0] * (static_cast<float>(Lane<F, Space>::byte_of(codes(col / 4), col % 4)) - side[1]);
        } else {
            Lane<F, Space> block = lane_;
            block.block = col / F::kBlockCols;
            return F::value(block, col % F::kBlockCols);
        }
    }

    Lane<F, Space> lane_;
    const Panel& panel_;
    SideRow side_;
    unsigned col_;
    unsigned step_;
};

}  // namespace moeq::cuda
