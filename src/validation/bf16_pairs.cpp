#include "validation/bf16_pairs.hpp"

#include <cmath>

#include "formats/list.hpp"
#include "formats/row_layout.hpp"
#include "formats/side_scales.hpp"

namespace moeq::validation {
namespace {

float to_bf16(double value) { return bf16_to_f32(f32_to_bf16(static_cast<float>(value))); }

/// As much of a kernel's lane as a format needs to find its scales in one block.
struct ScaleReader {
    const uint8_t* block;

    uint32_t word(int offset) const { return load<uint32_t>(block + offset); }
    float f16(int offset) const { return load_f16(block + offset); }
    int i16(int offset) const { return load<int16_t>(block + offset); }
    int i8(int offset) const { return load<int8_t>(block + offset); }
    uint32_t bits(int offset, int from, int width, int to = 0) const {
        return ((word(offset) >> from) & 0x01010101U * ((1U << width) - 1)) << to;
    }
    uint32_t bit_field(int offset, int index, int width) const {
        return format::bit_field(block + offset, index, width);
    }

    static uint32_t shift_right(uint32_t value, int count) { return value >> count; }
    static uint32_t byte_of(uint32_t value, int index) { return (value >> (8 * index)) & 255; }
    static float to_float(uint32_t value) { return static_cast<float>(static_cast<int>(value)); }
    static float as_float(uint32_t pattern) { return std::bit_cast<float>(pattern); }
    static uint32_t as_word(int value) { return value; }
    static uint32_t low_halves(uint32_t value) { return value; }
    static float from_f16(uint32_t half) { return f16_to_f32(half); }
    static float e4m3_magnitude(int code, int power) { return std::ldexp(f16_to_f32((code & 0x7F) << 7), 8 + power); }
};

/// A weight is scale * (code - centre) + bias.
struct Group {
    float scale;
    float bias;
};

template <class F>
Group group_at(const Weights& weights, int64_t expert, int64_t row, int64_t col) {
    constexpr float kMiddle = F::kMaxCode / 2.0F;
    if constexpr (F::kSideFactor != 0) {
        const ScaleGrid grid(weights);
        const int64_t grid_row = row / grid.block.rows, grid_col = col / grid.block.cols;
        const float scale = load_scale(grid.at(expert, grid_row, grid_col), weights.scales.type) * F::kSideFactor;
        const GroupOffsets offsets(weights);
        if (offsets.data.empty() && F::kZero != format::kHasBias) return {scale, 0};
        const uint8_t* own = offsets.data.empty() ? nullptr : offsets.at(grid.shape, expert, grid_row, grid_col);
        const auto zero = static_cast<float>(own != nullptr ? *own : F::kSideScales.usual_zero);
        const float bias = offsets.size > 1 ? load_scale(own, weights.scales.type) : -zero * scale;
        return {scale, std::fma(scale, kMiddle, bias)};
    } else {
        const ScaleReader reader{reinterpret_cast<const uint8_t*>(weights.expert(expert).data()) +
                                 RowLayout(weights).row_offset(row) + col / F::kBlockCols * F::kBlockBytes};
        const auto step = static_cast<int>(col % F::kBlockCols / 32),
                   group = static_cast<int>(col % 32 / F::kGroupCols);
        const float scale = F::scale(reader, step, group);
        if constexpr (F::kZero == format::kHasBias)
            return {scale, std::fma(scale, kMiddle, F::bias(reader, step, group))};
        return {scale, 0};
    }
}

using FindGroup = Group (*)(const Weights& weights, int64_t expert, int64_t row, int64_t col);

template <class F>
constexpr FindGroup finder_of() {
    if constexpr (F::kInteger) return group_at<F>;
    return nullptr;
}

/// Null if the weights are rounded one by one.
template <class... F>
FindGroup finder_for(const Weights& weights, format::List<F...> /*list*/) {
    constexpr FindGroup kFinders[] = {finder_of<F>()...};
    const bool by_column = kernel_format(weights).index() == sizeof...(F) - 1;
    static_assert(std::is_same_v<std::tuple_element_t<sizeof...(F) - 1, std::tuple<F...>>, format::Int4ByColumn>);
    return by_column ? nullptr : kFinders[weights.format.info().index()];
}

}  // namespace

void round_as_bf16_pairs(const Weights& weights, int64_t expert, int64_t row, std::span<float> values) {
    constexpr int64_t kLeastGroupCols = 16;
    const FindGroup find = finder_for(weights, format::All{});
    Group group{};
    for (int64_t col = 0; col < std::ssize(values); ++col) {
        if (find != nullptr && col % kLeastGroupCols == 0) group = find(weights, expert, row, col);
        // Half a code, since a centre may lie between two.
        const double level = std::round(2 * (double{values[col]} - group.bias) / group.scale) / 2;
        values[col] = to_bf16(std::isfinite(level) ? level * to_bf16(group.scale) + to_bf16(group.bias) : values[col]);
    }
}

}  // namespace moeq::validation
