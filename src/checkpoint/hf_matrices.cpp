// docs/checkpoints.md lists the layouts.

#include "checkpoint/hf_matrices.hpp"

#include <algorithm>

#include "formats/side_scales.hpp"
#include "moe/arguments.hpp"

namespace moeq::hf {
namespace {

void check_present(const Tensor& tensor) {
    if (tensor.absent()) tensor.file->reject("has no tensor ", quote(tensor.name), ", which the index names");
}

/// A single matrix is decoded to f32, and experts are too many for that.
void require_kernels(int odd_bits, const Tensor& codes) {
    if (odd_bits != 0) {
        codes.refuse("has ", odd_bits, " bits for a weight, and groups or rows that moeq cannot run experts in; ",
                     "use another release of the model");
    }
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

std::string MatrixReader::sibling(const std::string& name, const char* suffix) {
    return (name.ends_with(".weight") ? name.substr(0, name.size() - 6) : name + ".") + suffix;
}

void MatrixReader::attach_scales(Weights& weights, const Tensor& tensor, bool transposed) {
    const auto [experts, rows, cols] = scale_shape(weights);
    tensor.expect(transposed ? Sizes{experts, cols, rows} : Sizes{experts, rows, cols});
    weights.scales = {tensor.scale_type(), tensor.data};
    if (!transposed) return;
    weights.scales.row_stride = size_of(weights.scales.type);
    weights.scales.col_stride = rows * weights.scales.row_stride;
}

const Tensor* MatrixReader::find(const std::string& name) {
    const auto entry = tensors_.find(name);
    if (entry == tensors_.end()) return nullptr;
    check_present(entry->second);
    ledger_.use(entry->first);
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

bool MatrixReader::has_prefix(const std::string& start) const {
    const auto next = tensors_.lower_bound(start);
    return next != tensors_.end() && next->first.starts_with(start);
}

/// A manifest may name a bank as llama.cpp stacks it, without the experts' numbers.
bool MatrixReader::is_rotated(const std::string& name) const {
    const size_t experts = name.find(".experts.");
    const size_t end = experts == name.npos ? name.npos : name.find_first_not_of("0123456789", experts + 9);
    return config_.rotation.rotates(name) || config_.rotation.rotates(name + ".weight") ||
           (end != name.npos && config_.rotation.rotates(name.substr(0, experts + 8) + name.substr(end)));
}

bool MatrixReader::has_part_of(const std::string& name) const {
    return codes_of(name) != nullptr || tensors_.contains(sibling(name, "scales")) ||
           tensors_.contains(name + "_scale");
}

const Tensor& MatrixReader::take_codes(const std::string& name) {
    if (const Tensor* codes = codes_of(name)) return take(std::string(codes->name));
    // The error names the codes as their companions would have them.
    if (tensors_.contains(sibling(name, "scales"))) return take(sibling(name, "qweight"));
    if (tensors_.contains(name + "_scales")) return take(name + "_blocks");
    const auto scales = tensors_.find(name + "_scale");
    const bool packed = tensors_.contains(name + "_shape") || tensors_.contains(name + "_global_scale") ||
                        (scales != tensors_.end() && config_.quantization.method.starts_with("compressed") &&
                         config_.quantization.widths().contains(4));
    return take(packed ? name + "_packed" : name);
}

const Tensor& MatrixReader::take_scales(const std::string& name, const Tensor& codes) {
    for (const std::string& spelled :
         {name + "_scale_inv", name + "_scale", name + "_scales", sibling(name, "scale")}) {
        if (const Tensor* scales = find(spelled)) return *scales;
    }
    if (codes.name.ends_with("_blocks")) return take(name + "_scales");
    if (config_.quantization.method != "fp8") return take(name + "_scale");
    return take(codes.dtype == "I8" ? sibling(name, "scale") : name + "_scale_inv");
}

std::vector<float> MatrixReader::floats(const std::string& name, const Sizes& shape, bool required) {
    return required || tensors_.contains(name) ? keeper_.decode(float_tensor(name, shape)) : std::vector<float>();
}

Weights MatrixReader::float_tensor(const std::string& name, const Sizes& shape) {
    const Tensor& tensor = take(name);
    tensor.expect(shape);
    if (tensor.dtype != "F32" && tensor.dtype != "F16" && tensor.dtype != "BF16")
        tensor.refuse("is ", quote(tensor.dtype));
    return {.format = tensor.dtype, .shape = {1, tensor.elements() / shape.back(), shape.back()}, .data = tensor.data};
}

/// ModelOpt folds some of them into the operator before, and does the same in every layer.
bool MatrixReader::needs_input_scales(const std::string& name, const Tensor& codes) const {
    const size_t layers = name.find("layers.");
    const size_t end = layers == name.npos ? name.npos : name.find('.', layers + 7);
    // read_each holds the other experts to the first.
    const bool later_expert = name.find(".experts.") != name.npos && name.find(".experts.0.") == name.npos;
    if (!config_.quantization.scales_inputs || end == name.npos || later_expert) return false;
    for (size_t layer = 0; layer < config_.layers.size(); ++layer) {
        const std::string other = concat(name.substr(0, layers + 7), layer, name.substr(end));
        const Tensor* its_codes = codes_of(other);
        if (its_codes != nullptr && its_codes->dtype == codes.dtype &&
            tensors_.contains(sibling(other, "pre_quant_scale")))
            return true;
    }
    return false;
}

/// From one number, or one for each expert.
std::vector<float> MatrixReader::per_expert(const Tensor& tensor, int64_t experts) const {
    if (tensor.elements() != 1) tensor.expect({experts});
    const ScaleType type = tensor.scale_type();
    std::vector<float> values;
    for (int64_t e = 0; e < experts && keeper_.reads_data(); ++e) {
        values.push_back(
            load_scale(reinterpret_cast<const uint8_t*>(&tensor.data[e % tensor.elements() * size_of(type)]), type));
    }
    return values;
}

/// FP8 or int8.
void MatrixReader::read_scaled_bytes(const std::string& name, Parts& parts) {
    Weights& weights = parts.weights;
    const bool is_int8 = codes_of(name)->dtype == "I8";
    const char* in_blocks = is_int8 ? "int8" : "fp8_block";
    const Tensor& scales = take_scales(name, *codes_of(name));
    const bool transposed = weights.layout == Layout::columns;
    const auto fits = [&](const char* format, BlockShape block) {
        weights.format = format;
        weights.block = block;
        const auto [experts, rows, cols] = scale_shape(weights);
        return scales.has_shape(transposed ? Sizes{experts, cols, rows} : Sizes{experts, rows, cols});
    };
    if (!is_int8 && size_of(scales.scale_type()) == 1 && fits("mxfp8", {}))
        return attach_scales(weights, scales, transposed);
    BlockShape block;
    for (const Scheme& scheme : config_.quantization.schemes) {
        if (is_int8 && scheme.group_size > 0 && fits("int8", {1, scheme.group_size}))
            return attach_scales(weights, scales, transposed);
        if (scheme.block_rows == 0) continue;
        block = {scheme.block_rows, scheme.block_cols};
        if (fits(in_blocks, block)) return attach_scales(weights, scales, transposed);
    }
    const bool is_given = block.rows != 0;
    if (!is_given) block = {128, 128};
    const auto [experts, rows, cols] = weights.shape;
    // transformers gives fused gate and up a scale each.
    const bool by_halves = name.ends_with("gate_up_proj") && rows % 2 == 0 && !transposed;
    if ((!is_given && fits(in_blocks, block)) || fits(is_int8 ? "int8" : "fp8_channel", {}) ||
        (by_halves && fits(in_blocks, {rows / 2, cols})) || (is_int8 && fits("int8", {rows, cols}))) {
        return attach_scales(weights, scales, transposed);
    }
    if (is_int8 || (scales.elements() != 1 && !scales.has_shape({experts}))) {
        scales.reject("has shape ", spell(scales.shape), ", which is not a scale for each matrix, row or block of ",
                      block.rows, " x ", block.cols);
    }
    weights.format = "f8_e4m3";
    weights.block = {};
    parts.expert_scales = per_expert(scales, weights.shape.experts);
}

void MatrixReader::read_fp4(const std::string& name, const Tensor& codes, Parts& parts) {
    Weights& weights = parts.weights;
    const Tensor& scales = take_scales(name, codes);
    // Only the scales tell FP4 from int4, except under DeepSeek-V4's quant_method.
    if (size_of(scales.scale_type()) != 1 && config_.quantization.method != "fp8") {
        codes.refuse("has two codes in a byte and ", quote(scales.dtype), " scales, which is neither MXFP4 nor NVFP4");
    }
    weights.format = scales.scale_type() == ScaleType::e4m3 ? "nvfp4_hf" : "mxfp4_hf";
    attach_scales(weights, scales, false);
    if (scales.scale_type() != ScaleType::e4m3) return;
    // compressed-tensors divides by its second scale, and ModelOpt multiplies.
    const bool divides = codes.name.ends_with("_packed");
    parts.expert_scales = per_expert(take(name + (divides ? "_global_scale" : "_scale_2")), weights.shape.experts);
    for (float& scale : parts.expert_scales) scale = divides ? 1 / scale : scale;
}

int64_t MatrixReader::rows_of(const std::string& name, bool stacked, bool transposed) {
    const Tensor& codes = take_codes(name);
    const bool gptq_or_awq = codes.name.ends_with("qweight");
    const size_t axis = (stacked ? 1 : 0) + (transposed || gptq_or_awq ? 1 : 0);
    if (codes.shape.size() <= axis || codes.data.empty()) codes.reject("has shape ", spell(codes.shape));
    return codes.shape[axis] * (gptq_or_awq && config_.quantization.method == "awq" ? 8 : 1);
}

MatrixReader::Parts MatrixReader::read_parts(const std::string& name, int64_t experts, int64_t rows, int64_t cols,
                                             bool transposed) {
    const Tensor& codes = take_codes(name);
    const bool gptq_or_awq = codes.name.ends_with("qweight");
    if (rows == kAny) rows = rows_of(name, experts != 0, transposed);
    experts = std::max<int64_t>(experts, 1);
    Parts parts{{.shape = {experts, rows, cols},
                 .data = codes.data,
                 .layout = transposed ? Layout::columns : Layout::rows,
                 .owner = keeper_.owner()}};
    blame(*codes.file, "tensor " + quote(codes.name), [&] { check_shape(parts.weights.shape); });
    if (const std::string scales = sibling(name, "pre_quant_scale");
        tensors_.contains(scales) || needs_input_scales(name, codes)) {
        parts.input_scales = floats(scales, {cols}, true);
    }

    const std::string& dtype = codes.dtype;
    const Sizes stored = transposed ? Sizes{experts, cols, rows} : Sizes{experts, rows, cols};
    const bool bytes = dtype == "U8" || dtype == "I8";
    if (gptq_or_awq) {
        read_gptq_or_awq(name, codes, parts);
    } else if (dtype == "F32" || dtype == "F16" || dtype == "BF16") {
        codes.expect(stored);
        parts.weights.format = dtype;
    } else if (dtype == "F8_E4M3" || (dtype == "I8" && codes.has_shape(stored) && !transposed)) {
        codes.expect(stored);
        read_scaled_bytes(name, parts);
    } else if (dtype == "U32") {
        read_mlx(name, codes, parts);
    } else if (dtype == "I32" && codes.name.ends_with("_packed")) {
        read_packed(name, codes, parts);
    } else if (dtype == "F4" || (bytes && !codes.has_shape({experts, rows, cols}))) {
        const bool by_blocks = codes.name.ends_with("_blocks");
        codes.expect(by_blocks ? Sizes{experts, rows, cols / 32, 16} : Sizes{experts, rows, bytes ? cols / 2 : cols});
        read_fp4(name, codes, parts);
    } else {
        codes.refuse("holds ", quote(dtype), " of shape ", spell(codes.shape), ", which moeq cannot run; ",
                     "use another release of the model");
    }
    if (parts.odd_bits != 0) widen(parts);
    const auto is_usual = [&](uint8_t zero) { return zero == parts.weights.format.info().side_scales.usual_zero; };
    if (parts.odd_bits == 0 && std::ranges::all_of(parts.zero_points, is_usual)) parts.zero_points.clear();
    return parts;
}

Weights MatrixReader::finish(Parts parts, const Tensor& codes) const {
    if (parts.odd_bits != 0) decode_to_floats(parts);
    Weights& weights = parts.weights;
    if (!parts.biases.empty()) weights.biases = keeper_.keep(std::move(parts.biases));
    weights.input_scales = keeper_.keep(std::move(parts.input_scales));
    weights.expert_scales = keeper_.keep(std::move(parts.expert_scales));
    weights.zero_points = keeper_.keep(std::move(parts.zero_points));
    weights.group_index = keeper_.keep(std::move(parts.group_index));
    blame(*codes.file, "tensor " + quote(codes.name), [&] { weights.validate(); });
    return weights;
}

Weights MatrixReader::read(const std::string& name, int64_t experts, int64_t rows, int64_t cols, bool transposed) {
    Parts parts = read_parts(name, experts, rows, cols, transposed);
    if (experts != 0) require_kernels(parts.odd_bits, *codes_of(name));
    Weights weights = finish(std::move(parts), *codes_of(name));
    if (is_rotated(name)) {
        if (transposed) codes_of(name)->refuse("is rotated along its outputs");
        config_.rotation.apply(weights, name, keeper_);
    }
    return weights;
}

Weights MatrixReader::read_alone(const std::string& name) {
    const Tensor& codes = take_codes(name);
    if (codes.shape.size() != 2 || codes.data.empty())
        codes.refuse("has shape ", spell(codes.shape), ", and is not one matrix");
    int64_t cols = codes.shape[1];
    // Signed bytes are FP4 only under DeepSeek-V4's quant_method, or with a byte for a scale.
    const bool is_int8 = codes.dtype == "I8" && config_.quantization.method != "fp8" &&
                         size_of(take_scales(name, codes).scale_type()) > 1;
    if (codes.dtype == "U8" || (codes.dtype == "I8" && !is_int8)) cols *= 2;
    if (codes.dtype == "I32" || codes.dtype == "U32") cols = cols_of_integers(name, codes);
    Weights weights = read(name, 0, kAny, cols);
    ledger_.for_each_leftover(tensors_, sibling(name, ""), [&](std::string_view other, const Tensor& tensor) {
        if (!stands_beside_matrix(other) && !is_void(tensor)) refuse_tensor(*tensor.file, other, "matrix");
    });
    return weights;
}

Weights MatrixReader::read_each(const std::string& prefix, const std::string& suffix, int64_t experts, int64_t rows,
                                int64_t cols) {
    const auto name_of = [&](int64_t expert) { return prefix + std::to_string(expert) + suffix; };
    const Weights first = read_parts(name_of(0), 0, rows, cols, false).weights;
    Parts bank{first};
    bank.weights.shape.experts = experts;
    bank.weights.data = bank.weights.scales.data = bank.weights.biases = {};
    for (int64_t e = 0; e < experts; ++e) {
        const Parts one = read_parts(name_of(e), 0, first.shape.rows, cols, false);
        const Weights& w = one.weights;
        require_kernels(one.odd_bits, *codes_of(name_of(e)));
        // Experts are quantized alike, so what one has the others need.
        for (const char* part : {"weight_zero_point", "weight_g_idx", "g_idx", "pre_quant_scale"}) {
            const std::string own = sibling(name_of(e), part), firsts = sibling(name_of(0), part);
            if (ledger_.used(own) != ledger_.used(firsts)) take(ledger_.used(own) ? firsts : own);
        }
        if (w.format != first.format || w.layout != first.layout || w.block != first.block ||
            w.scales.type != first.scales.type || w.biases.size() != first.biases.size() ||
            is_rotated(name_of(e)) != is_rotated(name_of(0))) {
            codes_of(name_of(e))
                ->refuse("is ", w.format.name(), ", and is not stored as the first expert's ", first.format.name(),
                         " is");
        }
        bank.weights.expert_data.push_back(w.data);
        if (!w.scales.empty()) bank.weights.scales.expert_data.push_back(w.scales.data);
        bank.input_scales.insert(bank.input_scales.end(), one.input_scales.begin(), one.input_scales.end());
        bank.biases.insert(bank.biases.end(), w.biases.begin(), w.biases.end());
        append(bank.expert_scales, one.expert_scales, e, [] { return std::vector<float>{1}; });
        append(bank.zero_points, one.zero_points, e, [&] {
            return std::vector<uint8_t>(w.shape.rows * scale_shape(w).cols, w.format.info().side_scales.usual_zero);
        });
        append(bank.group_index, one.group_index, e, [&] { return groups_in_order(w); });
    }
    Weights weights = finish(std::move(bank), *codes_of(name_of(0)));
    if (is_rotated(name_of(0))) config_.rotation.apply(weights, name_of(0), keeper_);
    return weights;
}

bool MatrixReader::is_void(const Tensor& tensor) const {
    check_present(tensor);
    const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
    return is_harmless_if_zero(tensor.name) && (!keeper_.reads_data() || std::ranges::all_of(tensor.data, is_zero));
}

void MatrixReader::refuse_leftovers(const std::string& prefix) const {
    ledger_.for_each_leftover(tensors_, prefix, [&](std::string_view name, const Tensor& tensor) {
        if (!is_void(tensor)) refuse_tensor(*tensor.file, name, "layer");
    });
}

}  // namespace moeq::hf
