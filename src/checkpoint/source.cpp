#include "checkpoint/source.hpp"

#include <cmath>

#include "formats/row_layout.hpp"
#include "formats/side_scales.hpp"
#include "support/names.hpp"

namespace moeq {

Keeper::Keeper(const LayerSource& source, Depth depth)
    : parts_(std::make_shared<std::vector<std::shared_ptr<const void>>>()), depth_(depth) {
    if (depth == Depth::headers) return;  // its views are not kept, and every layer would list every shard
    for (const MappedFile& file : source.files) parts_->push_back(file.owner());
}

std::vector<float> Keeper::decode(const Weights& tensor) const {
    if (!reads_data()) return {};
    std::vector<float> values(tensor.shape.experts * tensor.shape.rows * tensor.shape.cols);
    tensor.dequantize(values);
    return values;
}

std::span<const float> Keeper::keep_decoded(const Weights& tensor) const {
    std::vector<float> values = decode(tensor);
    values.resize(tensor.shape.experts * tensor.shape.rows * tensor.shape.cols);
    return keep(std::move(values));
}

const Family& find_family(std::span<const Family> families, std::string_view name, Scope scope, const MappedFile& file,
                          const char* key) {
    for (const Family& family : families) {
        if (name == family.name) return family;
    }
    if (scope == Scope::experts) return kUnknownFamily;
    file.refuse(key, " ", quote(name), " is not one of ", list_names(families),
                "; without its routing, it opens for its experts only, and in moeq.transformers");
}

Activation situ(float gate_limit, float up_limit) {
    return {.kind = Activation::Kind::situ,
            .gate_limit = gate_limit,
            .up_limit = up_limit > 0 ? up_limit : Activation::kNoLimit};
}

Weights with_column_scales(const Weights& router, std::span<const float> scales, const Keeper& keeper) {
    if (!keeper.reads_data()) return router;
    std::vector<float> values = keeper.decode(router);
    const float root = std::sqrt(static_cast<float>(scales.size()));
    for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i % scales.size()] / root;
    return {.format = "f32",
            .shape = router.shape,
            .data = std::as_bytes(keeper.keep(std::move(values))),
            .owner = router.owner};
}

bool normalizes(Norm norm, std::optional<bool> key) {
    if (norm == Norm::always || norm == Norm::never) return norm == Norm::always;
    return key.value_or(norm == Norm::unless_cleared);
}

Activation with_limit(Activation activation, const Family& family, float limit) {
    if (limit == 0) return activation;
    activation.up_limit = limit;
    (family.has(kClampsGate) || family.has(kOpenAiSwiglu) ? activation.gate_limit : activation.output_limit) = limit;
    return activation;
}

Weights half_of(const Weights& fused, int which, bool in_turns) {
    require(fused.shape.rows % 2 == 0, "gate and up have ", fused.shape.rows, " rows between them");
    require(GroupOffsets(fused).data.empty() && fused.layout != Layout::awq,
            "gate and up cannot be fused with zero points");
    const RowLayout layout(fused);
    const int64_t first_row = which * (in_turns ? 1 : fused.shape.rows / 2);
    Weights half = fused;
    half.shape.rows /= 2;
    half.row_stride = layout.row_stride * (in_turns ? 2 : 1);
    if (fused.layout != Layout::rows) half.col_stride = layout.col_stride;
    if (fused.expert_data.empty()) {
        half.expert_stride = layout.expert_stride;
        half.data = fused.data.subspan(first_row * layout.row_stride);
    }
    for (auto& bytes : half.expert_data) bytes = bytes.subspan(first_row * layout.row_stride);
    if (!fused.format.has_block_scales()) return half;

    const ScaleGrid grid(fused);
    require(grid.block.rows == 1 || (!in_turns && half.shape.rows % grid.block.rows == 0),
            "a block of scales spans rows of both gate and up");
    half.scales.data = fused.scales.data.subspan(first_row / grid.block.rows * grid.row_stride);
    half.scales.expert_stride = grid.expert_stride;
    half.scales.row_stride = grid.row_stride * (in_turns ? 2 : 1);
    return half;
}

}  // namespace moeq
