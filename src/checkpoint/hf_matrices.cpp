// docs/checkpoints.md lists the layouts.

#include "checkpoint/hf_matrices.hpp"

#include <algorithm>
#include <numeric>

#include "formats/side_scales.hpp"
#include "moe/arguments.hpp"
#include "support/names.hpp"

namespace moeq::hf {
namespace {

using Sizes = std::vector<int64_t>;

constexpr uint8_t kUsualZero = 8;

/// A sibling of "x.weight" is "x.`suffix`".
std::string sibling(const std::string& name, const char* suffix) {
    return (name.ends_with(".weight") ? name.substr(0, name.size() - 6) : name + ".") + suffix;
}

int64_t elements(const Tensor& tensor) {
    return std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
}

/// Dimensions of 1 aside.
bool has_shape(const Tensor& tensor, Sizes wanted) {
    Sizes shape = tensor.shape;
    std::erase(shape, 1);
    std::erase(wanted, 1);
    return shape == wanted;
}

void expect(const Tensor& tensor, Sizes wanted, const char* dtype = nullptr) {
    if (dtype != nullptr && tensor.dtype != dtype) tensor.reject("is ", quote(tensor.dtype), ", and must be ", dtype);
    if (has_shape(tensor, wanted)) return;
    if (wanted.size() > tensor.shape.size() && wanted[0] == 1) wanted.erase(wanted.begin());
    tensor.reject("has shape ", spell(tensor.shape), ", and must have ", spell(wanted));
}

ScaleType scale_type(const Tensor& tensor) {
    using enum ScaleType;
    constexpr Named<ScaleType> kTypes[] = {{"F32", f32},      {"F16", f16}, {"BF16", bf16},
                                           {"F8_E8M0", e8m0}, {"U8", e8m0}, {"F8_E4M3", e4m3}};
    for (const auto& [name, type] : kTypes) {
        if (tensor.dtype == name) return type;
    }
    tensor.refuse("is ", quote(tensor.dtype), ", and scales must be one of ", list_names(kTypes));
}

/// `weights` has its format, shape and block by now.
void attach_scales(Weights& weights, const Tensor& tensor, bool transposed) {
    const auto [experts, rows, cols] = scale_shape(weights);
    expect(tensor, transposed ? Sizes{experts, cols, rows} : Sizes{experts, rows, cols});
    weights.scales = {scale_type(tensor), tensor.data};
    if (!transposed) return;
    weights.scales.row_stride = size_of(weights.scales.type);
    weights.scales.col_stride = rows * weights.scales.row_stride;
}

int nibble(const Tensor& tensor, int64_t word, int64_t index, uint32_t added_to_word = 0) {
    return static_cast<int>((load<uint32_t>(&tensor.data[4 * word]) + added_to_word) >> (4 * index) & 15);
}

/// [rows, groups], from `zero(row, group)`.
std::vector<uint8_t> unpack_zeros(const Shape& grid, auto zero) {
    std::vector<uint8_t> zeros(grid.rows * grid.cols);
    for (int64_t row = 0; row < grid.rows; ++row) {
        for (int64_t group = 0; group < grid.cols; ++group) zeros[row * grid.cols + group] = zero(row, group);
    }
    return zeros;
}

std::vector<int32_t> groups_in_order(const Weights& weights) {
    std::vector<int32_t> index(weights.shape.cols);
    for (size_t col = 0; col < index.size(); ++col) index[col] = static_cast<int32_t>(col / weights.block.cols);
    return index;
}

/// Appends an expert's table, or `usual()` if it has none. `all` stays empty while every expert's is.
template <class T>
void append(std::vector<T>& all, const std::vector<T>& one, int64_t expert, auto usual) {
    if (all.empty() && one.empty()) return;
    const auto add = [&](const std::vector<T>& values) { all.insert(all.end(), values.begin(), values.end()); };
    for (int64_t earlier = all.empty() ? expert : 0; earlier > 0; --earlier) add(usual());
    add(one.empty() ? usual() : one);
}

}  // namespace

const Tensor* MatrixReader::find(const std::string& name) {
    const auto entry = tensors_.find(name);
    if (entry == tensors_.end()) return nullptr;
    taken_.insert(entry->first);
    return &entry->second;
}

const Tensor& MatrixReader::take(const std::string& name) {
    const Tensor* tensor = find(name);
    if (tensor == nullptr) {
        fail(Status::bad_file, printable(config_.file.path().parent_path().native()), ": has no tensor ", quote(name));
    }
    return *tensor;
}

const Tensor* MatrixReader::codes_of(const std::string& name) const {
    for (const std::string& spelled : {name, name + "_packed", name + "_blocks", sibling(name, "qweight")}) {
        if (const auto entry = tensors_.find(spelled); entry != tensors_.end()) return &entry->second;
    }
    return nullptr;
}

int64_t MatrixReader::cols_of(const Tensor& codes) const {
    if (codes.shape.size() != 2 || codes.data.empty())
        codes.refuse("has shape ", spell(codes.shape), ", and is not one matrix");
    if (codes.name.ends_with("qweight")) return codes.shape[0] * (config_.quantization.method == "awq" ? 1 : 8);
    return codes.shape[1] * (codes.dtype == "I32" ? 8 : (codes.dtype == "U8" || codes.dtype == "I8" ? 2 : 1));
}

const Tensor* MatrixReader::find_scales(const std::string& name) {
    for (const std::string& spelled :
         {name + "_scale_inv", name + "_scale", name + "_scales", sibling(name, "scale")}) {
        if (const Tensor* scales = find(spelled)) return scales;
    }
    return nullptr;
}

std::vector<float> MatrixReader::floats(const std::string& name, const Sizes& shape, bool required) {
    if (!required && !tensors_.contains(name)) return {};
    const Tensor& tensor = take(name);
    expect(tensor, shape);
    if (tensor.dtype != "F32" && tensor.dtype != "F16" && tensor.dtype != "BF16")
        tensor.refuse("is ", quote(tensor.dtype));
    return keeper_.decode(
        {.format = tensor.dtype, .shape = {1, elements(tensor) / shape.back(), shape.back()}, .data = tensor.data});
}

/// From one number, or one for each expert.
std::vector<float> MatrixReader::per_expert(const Tensor& tensor, int64_t experts) const {
    if (elements(tensor) != 1) expect(tensor, {experts});
    const ScaleType type = scale_type(tensor);
    std::vector<float> values;
    for (int64_t e = 0; e < experts && keeper_.reads_data(); ++e) {
        values.push_back(
            load_scale(reinterpret_cast<const uint8_t*>(&tensor.data[e % elements(tensor) * size_of(type)]), type));
    }
    return values;
}

void MatrixReader::read_fp8(const std::string& name, Parts& parts) {
    Weights& weights = parts.weights;
    const Tensor* scales = find_scales(name);
    if (scales == nullptr) take(name + (config_.quantization.method == "fp8" ? "_scale_inv" : "_scale"));
    const bool transposed = weights.layout == Layout::columns;
    const auto fits = [&](const char* format, BlockShape block) {
        weights.format = format;
        weights.block = block;
        const auto [experts, rows, cols] = scale_shape(weights);
        return has_shape(*scales, transposed ? Sizes{experts, cols, rows} : Sizes{experts, rows, cols});
    };
    const BlockShape block = config_.quantization.fp8_block;
    if ((size_of(scale_type(*scales)) == 1 && fits("mxfp8", {})) || fits("fp8_block", block) ||
        fits("fp8_channel", {})) {
        return attach_scales(weights, *scales, transposed);
    }
    if (elements(*scales) != 1 && !has_shape(*scales, {weights.shape.experts})) {
        scales->reject("has shape ", spell(scales->shape), ", which is not a scale for each matrix, row or block of ",
                       block.rows, " x ", block.cols);
    }
    weights.format = "f8_e4m3";
    parts.expert_scales = per_expert(*scales, weights.shape.experts);
}

void MatrixReader::read_fp4(const std::string& name, const Tensor& codes, Parts& parts) {
    Weights& weights = parts.weights;
    const Tensor* scales = find_scales(name);
    if (scales == nullptr) codes.reject("has no scales beside it");
    // Only the scales tell FP4 from int4, except under DeepSeek-V4's quant_method.
    if (size_of(scale_type(*scales)) != 1 && config_.quantization.method != "fp8") {
        codes.refuse("has two codes in a byte and ", quote(scales->dtype), " scales, which is neither MXFP4 nor NVFP4");
    }
    weights.format = scale_type(*scales) == ScaleType::e4m3 ? "nvfp4_hf" : "mxfp4_hf";
    attach_scales(weights, *scales, false);
    if (scale_type(*scales) != ScaleType::e4m3) return;
    // compressed-tensors divides by its second scale, and ModelOpt multiplies.
    const bool divides = codes.name.ends_with("_packed");
    parts.expert_scales = per_expert(take(name + (divides ? "_global_scale" : "_scale_2")), weights.shape.experts);
    for (float& scale : parts.expert_scales) scale = divides ? 1 / scale : scale;
}

int64_t MatrixReader::group_size(const Tensor& scales, int64_t groups, int64_t cols) const {
    const int64_t given = config_.quantization.group_size;
    if (given > 0 && given < cols && ceil_div(cols, given) == groups) return given;
    if (groups == 0 || cols % groups != 0) scales.reject("has ", groups, " groups for ", cols, " columns");
    return cols / groups;
}

void MatrixReader::read_group_index(const std::string& name, Parts& parts) {
    const Tensor* tensor = find(name);
    if (tensor == nullptr) return;
    expect(*tensor, {parts.weights.shape.cols}, "I32");
    if (!keeper_.reads_data()) return;
    parts.group_index.resize(parts.weights.shape.cols);
    std::ranges::copy(tensor->data, std::as_writable_bytes(std::span(parts.group_index)).begin());
    if (parts.group_index == groups_in_order(parts.weights)) parts.group_index.clear();
}

void MatrixReader::read_packed_int4(const std::string& name, Parts& parts) {
    Weights& weights = parts.weights;
    const Tensor& scales = take(name + "_scale");
    weights.format = "int4";
    weights.block = {
        1, group_size(scales, elements(scales) / (weights.shape.experts * weights.shape.rows), weights.shape.cols)};
    attach_scales(weights, scales, false);
    find(name + "_shape");
    if (weights.shape.experts != 1) return;
    read_group_index(name + "_g_idx", parts);
    if (const Tensor* zeros = find(name + "_zero_point")) {
        const Shape grid = scale_shape(weights);
        expect(*zeros, {ceil_div(grid.rows, 8), grid.cols}, "I32");
        if (!keeper_.reads_data()) return;
        parts.zero_points =
            unpack_zeros(grid, [&](int64_t r, int64_t g) { return nibble(*zeros, r / 8 * grid.cols + g, r % 8); });
    }
}

void MatrixReader::read_gptq_or_awq(const std::string& name, const Tensor& codes, Parts& parts) {
    const Quantization& quantization = config_.quantization;
    const bool awq = quantization.method == "awq";
    if (!awq && quantization.method != "gptq") {
        codes.refuse("is packed by quant_method ", quote(quantization.method), ", and moeq reads gptq and awq");
    }
    if (!quantization.objection.empty()) {
        codes.refuse(quantization.objection, ", and moeq reads 4 bits as gptq, gptq_v2 or AWQ's gemm");
    }
    Weights& weights = parts.weights;
    const auto [experts, rows, cols] = weights.shape;
    expect(codes, awq ? Sizes{cols, rows / 8} : Sizes{cols / 8, rows}, "I32");
    const Tensor& scales = take(sibling(name, "scales"));
    weights.format = "int4";
    weights.layout = awq ? Layout::awq : Layout::columns;
    weights.block = {1, group_size(scales, elements(scales) / rows, cols)};
    attach_scales(weights, scales, true);
    read_group_index(sibling(name, "g_idx"), parts);

    const Tensor& zeros = take(sibling(name, "qzeros"));
    const Shape grid = scale_shape(weights);
    const int64_t words = ceil_div(grid.rows, 8);
    expect(zeros, {grid.cols, words}, "I32");
    if (!keeper_.reads_data()) return;
    // GPTQModel takes the ones off a whole word, so a zero point of 0 borrows from its neighbour.
    const uint32_t lost = !awq && quantization.zeros_less_one ? 0x11111111 : 0;
    parts.zero_points = unpack_zeros(grid, [&](int64_t r, int64_t g) {
        return nibble(zeros, g * words + r / 8, awq ? r % 2 * 4 + r % 8 / 2 : r % 8, lost);
    });
}

MatrixReader::Parts MatrixReader::read_parts(const std::string& name, int64_t experts, int64_t rows, int64_t cols,
                                             bool transposed) {
    const Tensor& codes = take(codes_of(name) != nullptr ? std::string(codes_of(name)->name) : name);
    const bool gptq_or_awq = codes.name.ends_with("qweight");
    const size_t row_axis = (experts != 0 ? 1 : 0) + (transposed || gptq_or_awq ? 1 : 0);
    if (rows == kAny) {
        if (codes.shape.size() <= row_axis || codes.data.empty()) codes.reject("has shape ", spell(codes.shape));
        rows = codes.shape[row_axis] * (gptq_or_awq && config_.quantization.method == "awq" ? 8 : 1);
    }
    experts = std::max<int64_t>(experts, 1);
    Parts parts{{.shape = {experts, rows, cols},
                 .data = codes.data,
                 .layout = transposed ? Layout::columns : Layout::rows,
                 .owner = keeper_.owner()}};
    blame(*codes.file, "tensor " + quote(codes.name), [&] { check_shape(parts.weights.shape); });
    // Hints for quantizing activations.
    for (const char* unused : {"input_scale", "input_global_scale", "input_zero_point", "activation_scale"})
        find(sibling(name, unused));

    const std::string& dtype = codes.dtype;
    const bool bytes = dtype == "U8" || dtype == "I8";
    if (gptq_or_awq) {
        read_gptq_or_awq(name, codes, parts);
    } else if (dtype == "F32" || dtype == "F16" || dtype == "BF16" || dtype == "F8_E4M3") {
        expect(codes, transposed ? Sizes{experts, cols, rows} : Sizes{experts, rows, cols});
        dtype == "F8_E4M3" ? read_fp8(name, parts) : void(parts.weights.format = dtype);
    } else if (dtype == "I32" && !has_shape(codes, {experts, rows, cols / 4})) {
        expect(codes, {experts, rows, cols / 8});
        read_packed_int4(name, parts);
    } else if (dtype == "F4" || (bytes && !has_shape(codes, {experts, rows, cols}))) {
        const bool by_blocks = codes.name.ends_with("_blocks");
        expect(codes, by_blocks ? Sizes{experts, rows, cols / 32, 16} : Sizes{experts, rows, bytes ? cols / 2 : cols});
        read_fp4(name, codes, parts);
    } else {
        codes.refuse("holds ", bytes || dtype == "I32" ? "8-bit integers" : quote(dtype), ", which moeq cannot run; ",
                     "use the model's FP8, FP4, int4 or GGUF release");
    }
    if (std::ranges::all_of(parts.zero_points, [](uint8_t zero) { return zero == kUsualZero; }))
        parts.zero_points.clear();
    return parts;
}

Weights MatrixReader::finish(Parts parts, const Tensor& codes) const {
    Weights& weights = parts.weights;
    weights.expert_scales = keeper_.keep(std::move(parts.expert_scales));
    weights.zero_points = keeper_.keep(std::move(parts.zero_points));
    weights.group_index = keeper_.keep(std::move(parts.group_index));
    blame(*codes.file, "tensor " + quote(codes.name), [&] { weights.validate(); });
    return weights;
}

Weights MatrixReader::read(const std::string& name, int64_t experts, int64_t rows, int64_t cols, bool transposed) {
    Parts parts = read_parts(name, experts, rows, cols, transposed);
    return finish(std::move(parts), *codes_of(name));
}

Weights MatrixReader::read_each(const std::string& prefix, const std::string& suffix, int64_t rows, int64_t cols) {
    const auto name_of = [&](int64_t expert) { return prefix + std::to_string(expert) + suffix; };
    const Weights first = read_parts(name_of(0), 0, rows, cols, false).weights;
    Parts bank{first};
    bank.weights.shape.experts = config_.experts;
    bank.weights.data = bank.weights.scales.data = {};
    for (int64_t e = 0; e < config_.experts; ++e) {
        const Parts one = read_parts(name_of(e), 0, first.shape.rows, cols, false);
        const Weights& w = one.weights;
        if (w.format != first.format || w.layout != first.layout || w.block != first.block ||
            w.scales.type != first.scales.type) {
            codes_of(name_of(e))
                ->refuse("is ", w.format.name(), ", and is not stored as the first expert's ", first.format.name(),
                         " is");
        }
        bank.weights.expert_data.push_back(w.data);
        if (!w.scales.empty()) bank.weights.scales.expert_data.push_back(w.scales.data);
        append(bank.expert_scales, one.expert_scales, e, [] { return std::vector<float>{1}; });
        append(bank.zero_points, one.zero_points, e,
               [&] { return std::vector(w.shape.rows * scale_shape(w).cols, kUsualZero); });
        append(bank.group_index, one.group_index, e, [&] { return groups_in_order(w); });
    }
    return finish(std::move(bank), *codes_of(name_of(0)));
}

void MatrixReader::refuse_leftovers(const std::string& prefix) const {
    const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
    for (auto at = tensors_.lower_bound(prefix); at != tensors_.end() && at->first.starts_with(prefix); ++at) {
        if (taken_.contains(at->first)) continue;
        // AutoGPTQ gives every matrix a bias, of zeros if it had none.
        const bool may_be_void = config_.quantization.method == "gptq" && at->first.ends_with(".bias");
        if (may_be_void && (!keeper_.reads_data() || std::ranges::all_of(at->second.data, is_zero))) continue;
        at->second.refuse("is part of the layer, and moeq cannot use it");
    }
}

}  // namespace moeq::hf
