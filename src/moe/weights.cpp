#include "moeq/weights.hpp"

#include <bit>

#include "cpu/bank.hpp"
#include "formats/block_scales.hpp"
#include "formats/registry.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"

namespace moeq {
namespace {

constexpr int64_t kMaxExperts = 1 << 20;
constexpr int64_t kMaxRowsOrCols = 1 << 24;
constexpr int64_t kMaxElements = int64_t{1} << 48;

int64_t expert_bytes(const Weights& weights) {
    return weights.shape.rows * weights.format.row_bytes(weights.shape.cols);
}

void validate_shape(const Shape& shape) {
    require(shape.experts >= 1 && shape.experts <= kMaxExperts, "shape ", shape, " must have from 1 to ", kMaxExperts,
            " experts");
    require(shape.rows >= 1 && shape.rows <= kMaxRowsOrCols && shape.cols >= 1 && shape.cols <= kMaxRowsOrCols,
            "shape ", shape, " must have from 1 to ", kMaxRowsOrCols, " rows and columns");
    require(shape.rows * shape.cols <= kMaxElements / shape.experts, "shape ", shape, " is too large");
}

void validate_data(const Weights& w) {
    const int64_t bytes = expert_bytes(w);
    if (!w.expert_data.empty()) {
        require(w.data.empty() && w.expert_stride == 0,
                "with a buffer for each expert there is no other data, and no expert_stride");
        require(std::ssize(w.expert_data) == w.shape.experts, "data has ", w.expert_data.size(), " buffers, and shape ",
                w.shape, " needs one for each expert");
        for (int64_t e = 0; e < w.shape.experts; ++e) {
            require(w.expert_data[e].data() != nullptr, "data of expert ", e, " is null");
            require(std::ssize(w.expert_data[e]) == bytes, "data of expert ", e, " has ", w.expert_data[e].size(),
                    " bytes, and ", w.format.name(), " of shape ", w.shape, " needs ", bytes);
        }
        return;
    }
    const int64_t stride = w.expert_stride != 0 ? w.expert_stride : bytes;
    require(stride >= bytes && stride <= 4 * kMaxElements / w.shape.experts, "expert_stride is ", stride,
            ", and an expert has ", bytes, " bytes");
    const int64_t needed = (w.shape.experts - 1) * stride + bytes;
    require(w.expert_stride != 0 ? std::ssize(w.data) >= needed : std::ssize(w.data) == needed, "data has ",
            w.data.size(), " bytes, and ", w.format.name(), " of shape ", w.shape, " needs ", needed);
    require(w.data.data() != nullptr, "data is null");
}

void validate_scales(const Weights& w) {
    require(w.zero_points.empty() && w.group_index.empty(), w.format.name(), " takes no zero_points or group_index");
    if (!w.format.has_block_scales()) {
        require(w.scales.empty() && w.block.rows == 0 && w.block.cols == 0, w.format.name(),
                " takes no scales or block");
        return;
    }
    const BlockShape block = scale_block(w);
    for (const int64_t side : {block.rows, block.cols}) {
        require(side >= cpu::kPanelRows && side <= kMaxRowsOrCols && std::has_single_bit(static_cast<uint64_t>(side)),
                "block is ", block.rows, " x ", block.cols, ", and each side must be a power of two from ",
                cpu::kPanelRows);
    }
    const Shape shape = scale_shape(w);
    require(w.scales.data() != nullptr && std::ssize(w.scales) == shape.experts * shape.rows * shape.cols,
            "scales has ", w.scales.size(), " values, and ", w.format.name(), " of shape ", w.shape, " needs ", shape);
}

void check_expert(int64_t index, const Shape& shape) {
    require(index >= 0 && index < shape.experts, "expert ", index, " is not among the ", shape.experts);
}

void decode_rows(const Weights& w, int64_t expert, int64_t first_row, std::span<float> out) {
    const int64_t cols = w.shape.cols;
    const int64_t row_bytes = w.format.row_bytes(cols);
    const auto* bytes = reinterpret_cast<const uint8_t*>(w.expert(expert).data());
    for (int64_t row = first_row; !out.empty(); ++row, out = out.subspan(cols)) {
        w.format.info().decode_row(bytes + row * row_bytes, cols, out.data());
        if (!w.format.has_block_scales()) continue;
        const BlockShape block = scale_block(w);
        const Shape shape = scale_shape(w);
        const float* scale = &w.scales[(expert * shape.rows + row / block.rows) * shape.cols];
        for (int64_t first = 0; first < cols; first += block.cols, ++scale) {
            for (float& value : out.subspan(first, std::min(block.cols, cols - first))) value *= *scale;
        }
    }
}

}  // namespace

void Weights::validate() const {
    validate_shape(shape);
    validate_data(*this);
    validate_scales(*this);
}

std::span<const std::byte> Weights::expert(int64_t index) const {
    check_expert(index, shape);
    if (!expert_data.empty()) return expert_data.at(index);
    validate_shape(shape);
    validate_data(*this);
    const int64_t bytes = expert_bytes(*this);
    return data.subspan(index * (expert_stride != 0 ? expert_stride : bytes), bytes);
}

void Weights::dequantize(std::span<float> out) const {
    validate();
    const int64_t count = shape.rows * shape.cols;
    require(out.data() != nullptr && std::ssize(out) == shape.experts * count, "out has ", out.size(),
            " values, and the weights have shape ", shape);
    for (int64_t e = 0; e < shape.experts; ++e) decode_rows(*this, e, 0, out.subspan(e * count, count));
}

void Weights::dequantize(int64_t expert, int64_t first_row, std::span<float> out) const {
    validate();
    require(
        std::ssize(out) % shape.cols == 0 && first_row >= 0 && first_row <= shape.rows - std::ssize(out) / shape.cols,
        "out has ", out.size(), " values, which are not whole rows of shape ", shape, " from row ", first_row);
    decode_rows(*this, expert, first_row, out);
}

int64_t Weights::packed_bytes() const {
    validate();
    return Bank::packed_bytes(*this) + static_cast<int64_t>(scales.size_bytes());
}

PackedWeights Weights::pack(const Context& context, const PackOptions& options) const {
    validate();
    return PackedWeights(std::make_shared<const Bank>(Bank::pack(*this, context.state().cpu, options)));
}

Format PackedWeights::format() const { return bank_->format; }

Shape PackedWeights::shape() const { return bank_->shape; }

int64_t PackedWeights::bytes() const {
    return static_cast<int64_t>(bank_->memory.size() + bank_->scales.size() * sizeof(float));
}

void PackedWeights::unpack(int64_t expert, std::span<std::byte> out) const {
    check_expert(expert, shape());
    const int64_t needed = shape().rows * format().row_bytes(shape().cols);
    require(out.data() != nullptr && std::ssize(out) == needed, "out has ", out.size(), " bytes, and an expert has ",
            needed);
    bank_->unpack(expert, reinterpret_cast<uint8_t*>(out.data()));
}

}  // namespace moeq
