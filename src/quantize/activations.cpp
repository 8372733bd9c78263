#include "quantize/activations.hpp"

#include <cstring>
#include <span>

#include "formats/encoding.hpp"

namespace moeq {
namespace {

float largest_magnitude(std::span<const float> values) {
    int32_t largest = 0;
    for (const float value : values) largest = std::max(largest, rounding::magnitude_bits(value));
    return std::bit_cast<float>(largest);
}

template <Precision P>
void round_row(std::span<float> row, const QuantizedRow& out) {
    const ActivationFormat format = activation_format(P);
    const int64_t block_cols = format.block_cols != 0 ? format.block_cols : std::ssize(row);
    const float row_scale = format.row_scale ? rounding::row_scale(P, largest_magnitude(row)) : 1;
    if (out.row_scale != nullptr) *out.row_scale = row_scale;
    for (int64_t first = 0, index = 0; first < std::ssize(row); first += block_cols, ++index) {
        const std::span block = row.subspan(first, std::min(block_cols, std::ssize(row) - first));
        const auto [stored, block_scale, inverse] =
            rounding::block_scale<P>(format.block_cols != 0 ? largest_magnitude(block) : 0, row_scale, [&](auto f) {
                float quads[4] = {};
                for (size_t i = 0; i < block.size(); ++i) quads[i / 4] += f(block[i]);
                return (quads[0] + quads[1]) + (quads[2] + quads[3]);
            });
        const int64_t scale_bytes = size_of(format.scale_type);
        if (out.scales != nullptr) std::memcpy(out.scales + index * scale_bytes, &stored, scale_bytes);
        const float scale = block_scale * row_scale;
        float sum = 0;
        for (int64_t col = first; col < first + std::ssize(block); ++col) {
            const auto [code, value] = rounding::round_value<P>(row[col] * inverse);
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
