// Integers that are packed in words of 32 bits, by compressed-tensors, GPTQ, AWQ or MLX. A weight is its scale times
// its code less a zero point, and a symmetric scheme's zero point is the middle code. MLX adds a bias instead.

#include <algorithm>

#include "checkpoint/hf_matrices.hpp"
#include "formats/side_scales.hpp"
#include "support/pages.hpp"

namespace moeq::hf {
namespace {

constexpr const char* kNotSymmetric = "holds zero points, and the config calls its scheme symmetric";

/// Codes that follow each other with no gaps, from the low bits up, in words that are `stride` apart.
struct Codes {
    std::span<const std::byte> data;
    int bits;
    int64_t stride = 1;
    uint32_t added_to_word = 0;

    uint8_t at(int64_t first_word, int64_t index) const {
        const auto word = [&](int64_t n) -> uint64_t {
            return load<uint32_t>(&data[4 * (first_word + n * stride)]) + added_to_word;
        };
        const int64_t n = index * bits / 32, shift = index * bits % 32;
        return (word(n) | (shift + bits > 32 ? word(n + 1) << 32 : 0)) >> shift & ((1 << bits) - 1);
    }
};

int64_t words_for(int64_t count, int64_t bits) { return ceil_div(count * bits, int64_t{32}); }

/// Of the widths that pack `count` codes in so many words, one that the config names, or else 4. 0 if there is none.
int bits_for(int64_t count, int64_t words, const Quantization& quantization) {
    int found = 0;
    for (const int bits : {4, 8, 2, 1, 3, 5, 6, 7}) {
        if (words_for(count, bits) != words) continue;
        if (quantization.widths().contains(bits)) return bits;
        if (found == 0) found = bits;
    }
    return found;
}

/// [rows, groups], from `zero(row, group)`.
std::vector<uint8_t> unpack_zeros(const Shape& grid, auto zero) {
    std::vector<uint8_t> zeros(grid.rows * grid.cols);
    for (int64_t row = 0; row < grid.rows; ++row) {
        for (int64_t group = 0; group < grid.cols; ++group) zeros[row * grid.cols + group] = zero(row, group);
    }
    return zeros;
}

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

/// The last two numbers of a weight_shape.
std::pair<int64_t, int64_t> rows_and_cols(const Tensor& shape) {
    if ((shape.dtype != "I64" && shape.dtype != "I32") || shape.elements() < 2) shape.reject("must hold a shape");
    const auto from_end = [&](size_t count) -> int64_t {
        return shape.dtype == "I64" ? load<int64_t>(shape.data.last(8 * count).data())
                                    : load<int32_t>(shape.data.last(4 * count).data());
    };
    return {from_end(2), from_end(1)};
}

}  // namespace

std::vector<int32_t> MatrixReader::groups_in_order(const Weights& weights) {
    std::vector<int32_t> index(weights.shape.cols);
    for (size_t col = 0; col < index.size(); ++col) index[col] = static_cast<int32_t>(col / weights.block.cols);
    return index;
}

int64_t MatrixReader::cols_of_integers(const std::string& name, const Tensor& codes) {
    const Quantization& quantization = config_.quantization;
    if (codes.dtype == "U32") {
        const Scheme scheme = quantization.mlx_scheme(module_of(name));
        const int64_t cols = scheme.bits >= 1 && scheme.bits <= 8 ? codes.shape[1] * 32 / scheme.bits : 0;
        const Tensor& scales = take(sibling(name, "scales"));
        if (cols == 0 || scheme.group_size < 1 || !scales.has_shape({codes.shape[0], cols / scheme.group_size}))
            codes.reject("does not have the bits and the group_size that the config gives it");
        return cols;
    }
    if (codes.name.ends_with("qweight"))
        return quantization.method == "awq" ? codes.shape[0] : codes.shape[0] * 32 / gptq_bits(name, codes);
    const std::set<int64_t> widths = quantization.widths();
    const int64_t only_width = widths.empty() ? 4 : (widths.size() == 1 ? *widths.begin() : 0);
    if ((only_width == 4 || only_width == 8) && find(name + "_shape") == nullptr)
        return codes.shape[1] * 32 / only_width;
    return rows_and_cols(take(name + "_shape")).second;
}

/// A `dynamic` rule may give any module a width of its own, which its zero points show.
int MatrixReader::gptq_bits(const std::string& name, const Tensor& codes) {
    const Quantization& quantization = config_.quantization;
    const bool awq = quantization.method == "awq";
    if (!awq && quantization.method != "gptq") {
        codes.refuse("is packed by quant_method ", quote(quantization.method), ", and moeq reads gptq and awq");
    }
    const std::string& packing = quantization.packing;
    if (!packing.empty() && (awq ? packing != "gemm" : packing != "gptq" && packing != "gptq_v2"))
        codes.refuse("is packed as ", quote(packing), ", and moeq reads gptq, gptq_v2 and AWQ's gemm");
    const Tensor& zeros = take(sibling(name, "qzeros"));
    const Tensor& scales = take(sibling(name, "scales"));
    for (const Tensor* part : {&zeros, &scales}) {
        if (part->shape.size() != 2 || part->data.empty()) part->reject("has shape ", spell(part->shape));
    }
    const int bits = bits_for(scales.shape[1], zeros.shape[1], quantization);
    if (bits == 0) zeros.expect({scales.shape[0], words_for(scales.shape[1], 4)});
    if (const auto named = quantization.widths(); !named.empty() && !named.contains(bits))
        codes.refuse("has ", *named.begin(), " bits by the config, and ", bits, " by its zero points");
    if (awq ? bits != 4 : bits != 3 && (bits == 0 || 32 % bits != 0))
        codes.refuse("has ", bits, " bits, which moeq cannot unpack");
    return bits;
}

void MatrixReader::read_groups(const Tensor& scales, const std::string& index_name, int bits, Parts& parts) {
    Weights& weights = parts.weights;
    const auto [experts, rows, cols] = weights.shape;
    const int64_t groups = scales.elements() / (experts * rows);
    int64_t size = groups != 0 && cols % groups == 0 ? cols / groups : 0;
    // The last group may be short. Then only the config tells the size.
    bool named = false;
    for (const Scheme& scheme : config_.quantization.schemes) {
        const int64_t given = scheme.group_size;
        if (named || !scheme.allows(bits) || given <= 0 || given >= cols || ceil_div(cols, given) != groups) continue;
        size = given;
        named = true;
    }
    if (size == 0) scales.reject("has ", groups, " groups for ", cols, " columns");
    weights.format = bits <= 4 ? "int4" : (bits == 5 ? "uint5" : (bits == 6 ? "uint6" : "uint8"));
    weights.block = {1, size};
    attach_scales(weights, scales, weights.layout != Layout::rows);
    const FormatInfo& info = weights.format.info();
    const bool same_width = 8 * info.block_bytes == bits * info.block_cols;
    const bool whole_units = cols % info.unit_cols == 0 || weights.layout == Layout::awq;
    parts.odd_bits = same_width && whole_units && (bits == 4 || has_scales_by_step(weights)) ? 0 : bits;

    const bool reordered = groups > 1 && config_.quantization.reordered(module_of(index_name), bits);
    const Tensor* index = reordered ? &take(index_name) : find(index_name);
    if (index == nullptr) return;
    if (experts != 1) refuse_tensor(*index->file, index->name, "layer");
    index->expect({cols}, "I32");
    if (!keeper_.reads_data()) return;
    parts.group_index.resize(cols);
    std::ranges::copy(index->data, std::as_writable_bytes(std::span(parts.group_index)).begin());
    for (const int32_t group : parts.group_index) {
        if (group < 0 || group >= groups) index->reject("has ", group, ", and there are ", groups, " groups");
    }
    if (parts.group_index == groups_in_order(weights)) parts.group_index.clear();
    if (!parts.group_index.empty() && bits != 4) parts.odd_bits = bits;
}

void MatrixReader::read_packed(const std::string& name, const Tensor& codes, Parts& parts) {
    const auto [experts, rows, cols] = parts.weights.shape;
    const Tensor* shape = find(name + "_shape");
    if (shape != nullptr && keeper_.reads_data() && rows_and_cols(*shape) != std::pair(rows, cols)) {
        const auto [its_rows, its_cols] = rows_and_cols(*shape);
        shape->reject("holds ", spell({its_rows, its_cols}), ", and the matrix must have ", spell({rows, cols}));
    }
    const int fitting = bits_for(cols, codes.shape.empty() ? 0 : codes.shape.back(), config_.quantization);
    const int bits = fitting != 0 ? fitting : 4;
    codes.expect({experts, rows, words_for(cols, bits)});
    read_groups(take(name + "_scale"), name + "_g_idx", bits, parts);

    const std::optional<bool> symmetric = config_.quantization.symmetric(module_of(name), bits);
    const Tensor* zeros = symmetric == false ? &take(name + "_zero_point") : find(name + "_zero_point");
    if (zeros == nullptr || (symmetric == true && is_void(*zeros))) return;
    if (symmetric == true && zeros->dtype != "I32") zeros->refuse(kNotSymmetric);
    if (experts != 1) refuse_tensor(*zeros->file, zeros->name, "layer");
    const Shape grid = scale_shape(parts.weights);
    zeros->expect({words_for(grid.rows, bits), grid.cols}, "I32");
    if (!keeper_.reads_data()) return;
    parts.zero_points = unpack_zeros(grid, [stored = Codes{zeros->data, bits, grid.cols}](int64_t row, int64_t group) {
        return stored.at(group, row);
    });
    const auto is_middle = [&](uint8_t zero) { return zero == 1 << (bits - 1); };
    if (symmetric == true && !std::ranges::all_of(parts.zero_points, is_middle)) zeros->refuse(kNotSymmetric);
}

void MatrixReader::read_gptq_or_awq(const std::string& name, const Tensor& codes, Parts& parts) {
    const Quantization& quantization = config_.quantization;
    const bool awq = quantization.method == "awq";
    const int bits = gptq_bits(name, codes);
    const auto [experts, rows, cols] = parts.weights.shape;
    codes.expect(awq ? Sizes{cols, rows / 8} : Sizes{words_for(cols, bits), rows}, "I32");
    parts.weights.layout = awq ? Layout::awq : Layout::columns;
    read_groups(take(sibling(name, "scales")), sibling(name, "g_idx"), bits, parts);

    const Tensor& zeros = take(sibling(name, "qzeros"));
    const Shape grid = scale_shape(parts.weights);
    const int64_t words = words_for(grid.rows, bits);
    zeros.expect({grid.cols, words}, "I32");
    const std::optional<bool> symmetric = quantization.symmetric(module_of(name), bits);
    // AWQ's kernels read the zero points whatever its config says.
    if (!keeper_.reads_data() || (symmetric == true && !awq)) return;
    // GPTQ's first format stores each zero point less one. GPTQModel takes the ones off a whole word, so a zero point
    // of 0 borrows from its neighbour.
    const bool less_one = !awq && quantization.packing != "gptq_v2";
    const Codes stored{zeros.data, bits, 1, less_one && bits != 3 ? UINT32_MAX / ((1U << bits) - 1) : 0};
    parts.zero_points = unpack_zeros(grid, [&](int64_t row, int64_t group) {
        return stored.at(group * words, awq ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row) +
               (less_one && bits == 3 ? 1 : 0);
    });
    // Some writers store a symmetric matrix's middle code as it is. No search gives every group one above the middle.
    const auto above_middle = [&](uint8_t zero) { return zero == (1 << (bits - 1)) + 1; };
    if (less_one && !symmetric && std::ranges::all_of(parts.zero_points, above_middle)) parts.zero_points.clear();
}

/// The shapes tell its modes apart.
void MatrixReader::read_mlx(const std::string& name, const Tensor& codes, Parts& parts) {
    Weights& weights = parts.weights;
    const auto [experts, rows, cols] = weights.shape;
    const int bits =
        cols % 32 != 0 || codes.shape.empty() ? 0 : bits_for(cols, codes.shape.back(), config_.quantization);
    codes.expect({experts, rows, words_for(cols, bits != 0 ? bits : 4)});
    const Tensor& scales = take(sibling(name, "scales"));
    if (scales.dtype == "U8") {
        if (bits != 4 && bits != 8) codes.refuse("has floats of ", bits, " bits");
        const bool by_sixteens = bits == 4 && scales.has_shape({experts, rows, cols / 16});
        weights.format = by_sixteens ? "nvfp4_hf" : (bits == 4 ? "mxfp4_hf" : "mxfp8");
        attach_scales(weights, scales, false);
        if (by_sixteens) weights.scales.type = ScaleType::e4m3;
        return;
    }
    read_groups(scales, sibling(name, "g_idx"), bits, parts);
    const Tensor& biases = take(sibling(name, "biases"));
    biases.expect(scales.shape, scales.dtype.c_str());
    weights.biases = biases.data;
}

/// To nibbles or bytes, under the same scales, where the kernels have a format for those.
void MatrixReader::widen(Parts& parts) const {
    Weights& weights = parts.weights;
    const auto [experts, rows, cols] = weights.shape;
    const int bits = parts.odd_bits, wide_bits = bits <= 4 ? 4 : 8;
    if (cols * wide_bits % 32 != 0 || (wide_bits == 8 && (!parts.group_index.empty() || !has_scales_by_step(weights))))
        return;
    const int64_t row_bytes = cols * wide_bits / 8;
    const auto pages = std::make_shared<Pages>(experts * rows * row_bytes, "widened codes");
    keeper_.hold(pages);
    const bool by_columns = weights.layout == Layout::columns;
    const Codes codes{weights.data, bits, by_columns ? rows : 1};
    const bool centred = parts.zero_points.empty() && weights.biases.empty();
    const int added = centred ? (1 << (wide_bits - 1)) - (1 << (bits - 1)) : 0;
    for (int64_t row = 0; row < experts * rows && keeper_.reads_data(); ++row) {
        uint8_t* out = pages->data() + row * row_bytes;
        const int64_t first = by_columns ? row : row * words_for(cols, bits);
        for (int64_t col = 0; col < cols; ++col)
            out[col * wide_bits / 8] |= (codes.at(first, col) + added) << (col * wide_bits % 8);
    }
    weights.data = std::as_bytes(std::span(pages->data(), experts * rows * row_bytes));
    weights.format = wide_bits == 4 ? "int4" : "uint8";
    weights.layout = Layout::rows;
    parts.odd_bits = 0;
}

void MatrixReader::decode_to_floats(Parts& parts) const {
    const Weights source = parts.weights;
    const auto [experts, rows, cols] = source.shape;
    const int bits = parts.odd_bits;
    require(source.biases.empty(), "biases need groups of a multiple of 32 columns");
    const auto pages = std::make_shared<Pages>(rows * cols * 4, "a decoded matrix");
    keeper_.hold(pages);
    const bool by_columns = source.layout == Layout::columns;
    const Codes codes{source.data, bits, by_columns ? rows : 1};
    const ScaleGrid grid(source);
    auto* values = reinterpret_cast<float*>(pages->data());
    for (int64_t row = 0; row < rows && keeper_.reads_data(); ++row) {
        for (int64_t col = 0; col < cols; ++col) {
            const int64_t group = parts.group_index.empty() ? col / grid.block.cols : parts.group_index[col];
            const int zero =
                parts.zero_points.empty() ? 1 << (bits - 1) : parts.zero_points[row * grid.shape.cols + group];
            const int level = codes.at(by_columns ? row : row * words_for(cols, bits), col) - zero;
            values[row * cols + col] =
                static_cast<float>(level) * load_scale(grid.at(0, row, group), source.scales.type);
        }
    }
    parts = {.weights = {.format = "f32",
                         .shape = source.shape,
                         .data = std::as_bytes(std::span(values, rows * cols)),
                         .owner = source.owner},
             .input_scales = std::move(parts.input_scales)};
}

}  // namespace moeq::hf
