#include "quantize/activations.hpp"

#include <span>

#include "formats/encoding.hpp"

namespace moeq {
namespace {

constexpr float kLargestE2m1 = 6;
/// A smaller range would have a subnormal scale, whose inverse overflows.
constexpr float kNegligible = 0x1p-115F;

/// As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
float largest_magnitude(std::span<const float> values) {
    int32_t largest = 0;
    for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
    return std::bit_cast<float>(largest);
}

float inverse_of(float scale) { return scale != 0 ? 1 / scale : 0; }

/// Rounds to nearest, ties to the even code, and saturates.
int f32_to_e2m1(float value) {
    const float v = std::abs(value);
    const int code = (v > 0.25F) + (v >= 0.75F) + (v > 1.25F) + (v >= 1.75F) + (v > 2.5F) + (v >= 3.5F) + (v > 5);
    return code + (std::signbit(value) ? 8 : 0);
}

float e2m1_to_f32(int code) {
    constexpr float kValues[16] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    return kValues[code];
}

/// The nearest E4M3 code and two on each side, nearest first so that it wins a tie.
uint8_t search_nvfp4_scale(std::span<const float> block, float row_scale) {
    const int nearest = f32_to_e4m3(largest_magnitude(block) / kLargestE2m1 * inverse_of(row_scale)) & 0x7F;
    int best = nearest;
    float least = INFINITY;
    for (const int code : {nearest, nearest - 1, nearest + 1, nearest - 2, nearest + 2}) {
        if (code < 0 || code >= 0x7F) continue;
        const float scale = e4m3_to_f32(code);
        const float inverse = inverse_of(scale * row_scale);
        float error = 0;  // in units of the row scale, where squares stay in range
        for (const float value : block) {
            const float miss = value * inverse_of(row_scale) - scale * e2m1_to_f32(f32_to_e2m1(value * inverse));
            error += miss * miss;
        }
        if (error < least) best = code;
        least = std::min(least, error);
    }
    return best;
}

float choose_row_scale(Precision precision, std::span<const float> row) {
    if (!activation_format(precision).row_scale) return 1;
    const float largest = largest_magnitude(row);
    if (precision == Precision::nvfp4)
        return largest < kNegligible * 1024 ? 0 : largest / (kLargestE2m1 * kLargestE4m3);
    const bool fits = largest >= 0x1p-4F && largest <= 65504;
    if (fits || largest == 0 || !std::isfinite(largest)) return 1;
    return std::ldexp(1.0F, std::max(std::ilogb(largest) - 14, -126));
}

/// Writes the scale as it is stored, and returns what values are multiplied by to become codes.
template <Precision P>
float choose_scale(std::span<const float> block, float row_scale, uint8_t* to) {
    if constexpr (P == Precision::int8 || P == Precision::fp8) {
        constexpr float kTop = P == Precision::int8 ? 127 : kLargestE4m3;
        const float largest = largest_magnitude(block);
        const bool negligible = largest < (P == Precision::int8 ? 0x1p-119F : kNegligible);
        store(to, negligible ? 0 : largest / kTop);
        return negligible ? 0 : kTop / largest;
    } else if constexpr (P == Precision::mxfp4) {
        constexpr uint32_t kFromRootOf2ToNextPower = 0x800000 - 0x3504F4;
        const float largest = largest_magnitude(block);
        const auto rounded_log = static_cast<int>((std::bit_cast<uint32_t>(largest) + kFromRootOf2ToNextPower) >> 23);
        *to = std::isfinite(largest) ? std::max(rounded_log - 2, 0) : 255;
        return 1 / e8m0_to_f32(*to);
    } else if constexpr (P == Precision::nvfp4) {
        *to = search_nvfp4_scale(block, row_scale);
        return inverse_of(e4m3_to_f32(*to) * row_scale);
    } else {
        store(to, 1.0F);
        return 1 / row_scale;
    }
}

struct Rounded {
    int code;
    float value;
};

template <Precision P>
Rounded round_value(float value) {
    if constexpr (P == Precision::int8) {
        constexpr float kRounder = 0x1.8p23F;
        return {std::bit_cast<int>(value + kRounder) & 255, (value + kRounder) - kRounder};
    } else if constexpr (P == Precision::fp8) {
        return {f32_to_e4m3(value), e4m3_to_f32(f32_to_e4m3(value))};
    } else if constexpr (P == Precision::bf16) {
        return {f32_to_bf16(value), bf16_to_f32(f32_to_bf16(value))};
    } else if constexpr (P == Precision::f16) {
        return {f32_to_f16(value), f16_to_f32(f32_to_f16(value))};
    } else {
        return {f32_to_e2m1(value), e2m1_to_f32(f32_to_e2m1(value))};
    }
}

template <Precision P>
void round_row(std::span<float> row, const QuantizedRow& out) {
    const ActivationFormat format = activation_format(P);
    const int64_t block_cols = format.block_cols != 0 ? format.block_cols : std::ssize(row);
    const float row_scale = choose_row_scale(P, row);
    if (out.row_scale != nullptr) *out.row_scale = row_scale;
    for (int64_t first = 0, index = 0; first < std::ssize(row); first += block_cols, ++index) {
        const std::span block = row.subspan(first, std::min(block_cols, std::ssize(row) - first));
        uint8_t unwanted[4];
        uint8_t* stored = out.scales != nullptr ? out.scales + index * size_of(format.scale_type) : unwanted;
        const float inverse = choose_scale<P>(block, row_scale, stored);
        const float scale = load_scale(stored, format.scale_type) * row_scale;
        float sum = 0;
        for (int64_t col = first; col < first + std::ssize(block); ++col) {
            const auto [code, value] = round_value<P>(row[col] * inverse);
            row[col] = value * scale;
            sum += value;
            if (out.codes == nullptr) continue;
            if (format.code_bits == 4) format::set_bit_field(out.codes + col / 2, col % 2, 4, code);
            if (format.code_bits == 8) out.codes[col] = code;
            if (format.code_bits == 16) store<uint16_t>(out.codes + 2 * col, code);
        }
        if (out.sums != nullptr) out.sums[index] = scale * sum;
    }
}

}  // namespace

ActivationFormat activation_format(Precision precision) {
    switch (precision) {
        case Precision::int8: return {8, 32, ScaleType::f32, false};
        case Precision::fp8: return {8, 128, ScaleType::f32, false};
        case Precision::mxfp4: return {4, 32, ScaleType::e8m0, false};
        case Precision::nvfp4: return {4, 16, ScaleType::e4m3, true};
        default: return {16, 0, ScaleType::f32, precision == Precision::f16};
    }
}

void round_activations(Precision precision, float* values, int64_t cols, const QuantizedRow& out) {
    const std::span row(values, cols);
    switch (precision) {
        case Precision::int8: return round_row<Precision::int8>(row, out);
        case Precision::bf16: return round_row<Precision::bf16>(row, out);
        case Precision::f16: return round_row<Precision::f16>(row, out);
        case Precision::fp8: return round_row<Precision::fp8>(row, out);
        case Precision::mxfp4: return round_row<Precision::mxfp4>(row, out);
        case Precision::nvfp4: return round_row<Precision::nvfp4>(row, out);
        default: return;
    }
}

}  // namespace moeq
