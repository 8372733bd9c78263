// The experts of a folder that moeq saved: each member of `Weights` is a tensor. docs/pytorch.md has the layout.

#include <algorithm>

#include "checkpoint/hf_matrices.hpp"
#include "moe/arguments.hpp"

namespace moeq::hf {
namespace {

/// A copy, since a file's bytes may have any alignment. Empty if there is no tensor.
template <class T>
std::vector<T> values_of(const Tensor* tensor, const char* dtype) {
    if (tensor == nullptr) return {};
    tensor->expect(tensor->shape, dtype);
    std::vector<T> values(tensor->elements());
    std::ranges::copy(tensor->data, std::as_writable_bytes(std::span(values)).begin());
    return values;
}

}  // namespace

std::optional<Weights> MatrixReader::read_saved(const std::string& name) {
    if (config_.quantization.method != kOwnMethod) return std::nullopt;
    const auto part = [&](const char* suffix) { return find(concat(name, ".", suffix)); };
    const std::vector<Format> all = formats();
    const auto format = std::ranges::find_if(all, [&](Format one) { return part(one.name()) != nullptr; });
    if (format == all.end()) return std::nullopt;
    const Tensor& codes = *part(format->name());
    if (codes.dtype != "U8" || codes.shape.size() != 3 || codes.data.empty())
        codes.reject("must be U8, with three dimensions");

    const int64_t cols = codes.shape[2] / format->block_bytes() * format->block_cols();
    Weights weights{.format = *format,
                    .shape = {codes.shape[0], codes.shape[1], cols},
                    .data = codes.data,
                    .owner = keeper_.owner()};
    // The files say nothing else of which tensors there must be.
    const Tensor& header = take(name + ".header");
    header.expect({4}, "I64");
    const std::vector<int64_t> numbers = values_of<int64_t>(&header, "I64");
    weights.block = {numbers[0], numbers[1]};
    weights.hadamard_block = numbers[2];
    int64_t count = 0;
    const auto optional = [&](const char* suffix) {
        const Tensor* found = part(suffix);
        count += found != nullptr ? 1 : 0;
        return found;
    };
    if (const Tensor* scales = optional("scales")) weights.scales = {scales->scale_type(), scales->data};
    if (const Tensor* biases = optional("biases")) weights.biases = biases->data;
    if (const Tensor* zeros = optional("zero_points"))
        weights.zero_points = {reinterpret_cast<const uint8_t*>(zeros->data.data()), zeros->data.size()};
    weights.group_index = keeper_.keep(values_of<int32_t>(optional("group_index"), "I32"));
    weights.expert_scales = keeper_.keep(values_of<float>(optional("expert_scales"), "F32"));
    weights.input_scales = keeper_.keep(values_of<float>(optional("input_scales"), "F32"));
    optional("bias");
    if (count != numbers[3]) header.reject("counts ", numbers[3], " tensors beside the codes, and there are ", count);
    blame(*codes.file, "tensor " + quote(codes.name), [&] { weights.validate(); });
    return weights;
}

}  // namespace moeq::hf
