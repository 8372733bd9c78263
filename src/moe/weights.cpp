#include "moeq/weights.hpp"

#include <algorithm>
#include <bit>

#include "formats/row_layout.hpp"
#include "formats/side_scales.hpp"
#include "moe/arguments.hpp"
#include "moe/context.hpp"
#include "moe/expert_map.hpp"
#include "moe/staging.hpp"
#include "quantize/hadamard.hpp"
#include "stream/loan.hpp"
#include "support/interrupts.hpp"
#include "weights/bank.hpp"

namespace moeq {
namespace {

constexpr int64_t kMaxExperts = 1 << 20;
constexpr int64_t kMaxRowsOrCols = 1 << 24;
constexpr int64_t kMaxElements = int64_t{1} << 48;
constexpr int64_t kMaxStride = int64_t{1} << 36;

/// One buffer or one for each expert, of data or of scales.
struct Buffers {
    const char* name;
    std::span<const std::byte> all;
    const std::vector<std::span<const std::byte>>& each;
    bool strided;
    int64_t extent;
    int64_t expert_stride;
};

void validate_buffers(const Weights& w, const Buffers& b) {
    const auto check = [&](std::span<const std::byte> bytes, int64_t needed, const auto&... which) {
        require(b.strided ? std::ssize(bytes) >= needed : std::ssize(bytes) == needed, b.name, which..., " has ",
                bytes.size(), " bytes, and ", w.format.name(), " of shape ", w.shape, " needs ", needed);
        require(bytes.data() != nullptr, b.name, which..., " is null");
    };
    if (b.each.empty()) {
        require(b.expert_stride >= b.extent && b.expert_stride <= 4 * kMaxElements / w.shape.experts,
                "expert_stride is ", b.expert_stride, ", and an expert has ", b.extent, " bytes of ", b.name);
        return check(b.all, (w.shape.experts - 1) * b.expert_stride + b.extent);
    }
    require(b.all.empty(), "with a buffer for each expert there is no other ", b.name);
    require(std::ssize(b.each) == w.shape.experts, b.name, " has ", b.each.size(), " buffers, and shape ", w.shape,
            " needs one for each expert");
    for (int64_t e = 0; e < w.shape.experts; ++e) check(b.each[e], b.extent, " of expert ", e);
}

void validate_strides(const char* name, int64_t row_stride, int64_t col_stride) {
    require(std::min(row_stride, col_stride) >= 0 && std::max(row_stride, col_stride) <= kMaxStride, name,
            " has a row_stride of ", row_stride, " and a col_stride of ", col_stride);
}

void validate_data(const Weights& w) {
    validate_strides("data", w.row_stride, w.col_stride);
    require(w.layout >= Layout::rows && w.layout <= Layout::awq, "layout is unknown");
    require(w.layout != Layout::awq || (w.format == Format("int4") && w.shape.rows % 8 == 0),
            "the AWQ layout is for int4 with a multiple of 8 rows");
    require(w.layout == Layout::rows || (w.format != Format("uint5") && w.format != Format("uint6")), w.format.name(),
            " has codes that straddle words, so its layout must be rows");
    const RowLayout layout(w);
    require(w.layout != Layout::rows || (w.col_stride == 0 && layout.row_stride >= layout.row_bytes), "row_stride is ",
            layout.row_stride, ", and rows must have ", layout.row_bytes, " bytes together, with no col_stride");
    require(w.expert_data.empty() || w.expert_stride == 0, "with a buffer for each expert there is no expert_stride");
    const bool strided = (w.expert_stride | w.row_stride | w.col_stride) != 0;
    validate_buffers(w, {"data", w.data, w.expert_data, strided, layout.extent, layout.expert_stride});
}

void check_by_column(const char* name, int64_t count, const Shape& shape) {
    require(count == 0 || count == shape.cols || count == shape.experts * shape.cols, name, " has ", count,
            " values, and must have ", shape.cols, ", or that many for each expert");
}

void validate_groups(const Weights& w, const Shape& scales) {
    const int64_t count = scales.experts * scales.rows * scales.cols;
    require(w.zero_points.empty() || std::ssize(w.zero_points) == count, "zero_points has ", w.zero_points.size(),
            " values, and must have the shape of scales, ", scales);
    if (!w.biases.empty()) {
        const int64_t size = size_of(w.scales.type);
        require(w.zero_points.empty() && size > 1 && has_scales_by_step(w),
                "biases need scales of f32, f16 or bf16 for runs of 32 columns, and no zero_points");
        require(std::ssize(w.biases) == count * size, "biases has ", w.biases.size() / size,
                " values, and must have the shape of scales, ", scales);
    }
    check_by_column("group_index", std::ssize(w.group_index), w.shape);
    for (const int32_t group : w.group_index) {
        require(group >= 0 && group < scales.cols, "group_index has ", group, ", and there are ", scales.cols,
                " groups");
    }
}

void check_expert_scales(std::span<const float> scales, const Shape& shape) {
    require(scales.empty() || std::ssize(scales) == shape.experts, "expert_scales has ", scales.size(),
            " values, and shape ", shape, " needs one for each expert");
}

void validate_scales(const Weights& w) {
    const char* name = w.format.name();
    const Scales& s = w.scales;
    check_expert_scales(w.expert_scales, w.shape);
    check_by_column("input_scales", std::ssize(w.input_scales), w.shape);
    const int64_t rotated = w.hadamard_block;
    require(rotated == 0 || (rotated > 0 && std::has_single_bit<uint64_t>(rotated) && w.shape.cols % rotated == 0),
            "hadamard_block is ", rotated, ", and must be a power of two that divides the ", w.shape.cols, " columns");
    require(GroupOffsets(w).data.empty() || w.format.info().side_scales.usual_zero != 0, name,
            " takes no zero_points or biases");
    require(w.group_index.empty() || w.format == Format("int4"), name, " takes no group_index");
    if (!w.format.has_block_scales()) {
        return require(s.empty() && w.block.rows == 0 && w.block.cols == 0, name, " takes no scales or block");
    }
    check_block(w);
    require(s.type >= ScaleType::f32 && s.type <= ScaleType::e4m3, "the type of scales is unknown");
    validate_strides("scales", s.row_stride, s.col_stride);
    const ScaleGrid grid(w);
    const bool strided = (s.expert_stride | s.row_stride | s.col_stride) != 0;
    require(strided || !s.expert_data.empty() || std::ssize(s.data) == w.shape.experts * grid.extent, "scales has ",
            s.data.size() / size_of(s.type), " values, and ", name, " of shape ", w.shape, " needs ", grid.shape);
    validate_buffers(w, {"scales", s.data, s.expert_data, strided, grid.extent, grid.expert_stride});
    validate_groups(w, grid.shape);
}

void check_expert(int64_t index, const Shape& shape) {
    require(index >= 0 && index < shape.experts, "expert ", index, " is not among the ", shape.experts);
}

void apply_scales(const Weights& w, int64_t expert, int64_t row, std::span<float> values) {
    const auto usual_zero = static_cast<float>(w.format.info().side_scales.usual_zero);
    const ScaleGrid grid(w);
    const GroupOffsets offsets(w);
    const int64_t scale_row = row / grid.block.rows;
    const auto apply = [&](int64_t group, std::span<float> members) {
        const float scale = load_scale(grid.at(expert, scale_row, group), w.scales.type);
        if (!w.biases.empty()) {
            const float bias = load_scale(offsets.at(grid.shape, expert, scale_row, group), w.scales.type);
            for (float& value : members) value = (value + usual_zero) * scale + bias;
            return;
        }
        if (!w.zero_points.empty()) {
            const float zero = *offsets.at(grid.shape, expert, scale_row, group);
            for (float& value : members) value += usual_zero - zero;
        }
        for (float& value : members) value *= scale;
    };
    const int32_t* group_index = group_index_of(w, expert);
    const int64_t run = group_index != nullptr ? 1 : grid.block.cols;
    for (int64_t col = 0; col < w.shape.cols; col += run) {
        apply(group_index != nullptr ? group_index[col] : col / run,
              values.subspan(col, std::min(run, w.shape.cols - col)));
    }
}

void decode_rows(const Weights& w, int64_t expert, int64_t first_row, std::span<float> out) {
    constexpr int64_t kRowsAtOnce = 32;
    const int64_t cols = w.shape.cols;
    const int64_t rows = std::ssize(out) / cols;
    const RowLayout layout(w);
    const auto* matrix = reinterpret_cast<const uint8_t*>(w.expert(expert).data());
    std::vector<uint8_t> bytes(std::min(rows, kRowsAtOnce) * layout.row_bytes);
    for (int64_t r = 0; r < rows; ++r) {
        if (r % kRowsAtOnce == 0) {
            layout.copy_rows(matrix, first_row + r, std::min(kRowsAtOnce, rows - r), 0, layout.row_bytes, bytes.data(),
                             layout.row_bytes);
        }
        const std::span values = out.subspan(r * cols, cols);
        w.format.info().decode_row(&bytes[r % kRowsAtOnce * layout.row_bytes], cols, values.data());
        if (w.format.has_block_scales()) apply_scales(w, expert, first_row + r, values);
        rotate_by_hadamard(values, w.hadamard_block);
        if (const float* factors = columns_of(w.input_scales, cols, expert)) {
            for (int64_t col = 0; col < cols; ++col) values[col] *= factors[col];
        }
        if (w.expert_scales.empty()) continue;
        for (float& value : values) value *= w.expert_scales[expert];
    }
}

void check_expert_bytes(std::span<std::byte> out, Format format, const Shape& shape) {
    const int64_t needed = shape.rows * format.row_bytes(shape.cols);
    require(out.data() != nullptr && std::ssize(out) == needed, "out has ", out.size(), " bytes, and an expert has ",
            needed);
}

const FormatInfo& packed_format(const Weights& weights, const Context& context, const PackOptions& options) {
    const FormatInfo& compact = kernel_format(weights);
    const bool decodes_quickly = context.state().cpu.path.common->permutes_codebooks && !compact.large_codebook;
    const bool widens = options.widen && !context.state().multiplier && !decodes_quickly;
    return widens && compact.widened() != nullptr ? *compact.widened() : compact;
}

}  // namespace

void check_shape(const Shape& shape) {
    require(shape.experts >= 1 && shape.experts <= kMaxExperts, "shape ", shape, " must have from 1 to ", kMaxExperts,
            " experts");
    require(shape.rows >= 1 && shape.rows <= kMaxRowsOrCols && shape.cols >= 1 && shape.cols <= kMaxRowsOrCols,
            "shape ", shape, " must have from 1 to ", kMaxRowsOrCols, " rows and columns");
    require(shape.rows * shape.cols <= kMaxElements / shape.experts, "shape ", shape, " is too large");
}

void check_block(const Weights& w) {
    const BlockShape block = scale_block(w);
    const BlockShape usual = scale_block({.format = w.format, .shape = w.shape});
    const auto need = [&](bool condition, const auto&... what) {
        require(condition, "block is ", block.rows, " x ", block.cols, ", and for ", w.format.name(), " must ",
                what...);
    };
    need(w.format.info().side_scales.adjustable || block == usual, "be ", usual.rows, " x ", usual.cols);
    need(std::min(block.rows, block.cols) >= 1 && std::max(block.rows, block.cols) <= kMaxRowsOrCols,
         "have sides from 1 to ", kMaxRowsOrCols);
    need(w.format == Format("int4") || !w.format.info().side_scales.adjustable || has_scales_by_step(w),
         "have a multiple of ", cpu::kStepCols, " columns, or whole rows");
}

void Weights::validate() const {
    check_shape(shape);
    validate_data(*this);
    validate_scales(*this);
}

std::span<const std::byte> Weights::expert(int64_t index) const {
    check_expert(index, shape);
    if (!expert_data.empty()) return expert_data.at(index);
    check_shape(shape);
    validate_data(*this);
    const RowLayout rows(*this);
    return data.subspan(index * rows.expert_stride, rows.extent);
}

Weights Weights::select(std::span<const int32_t> experts) const {
    validate();
    Weights some = *this;
    some.shape.experts = std::ssize(experts);
    check_shape(some.shape);
    some.data = some.scales.data = {};
    some.expert_data = some.scales.expert_data = {};
    some.expert_stride = some.scales.expert_stride = 0;
    for (const int32_t index : experts) {
        some.expert_data.push_back(expert(index));
        if (format.has_block_scales()) some.scales.expert_data.push_back(ScaleGrid(*this).expert(index));
    }

    struct Copies {
        std::shared_ptr<const void> source;
        std::vector<float> expert_scales;
        std::vector<uint8_t> zero_points;
        std::vector<int32_t> group_index;
        std::vector<float> input_scales;
        std::vector<std::byte> biases;
    };
    const auto by_column = [&](auto table) {
        const bool shared = std::ssize(table) == shape.cols;
        return shared ? std::vector(table.begin(), table.end()) : select_experts(table, shape.experts, experts);
    };
    const auto copies =
        std::make_shared<Copies>(Copies{owner, select_experts(expert_scales, shape.experts, experts),
                                        select_experts(zero_points, shape.experts, experts), by_column(group_index),
                                        by_column(input_scales), select_experts(biases, shape.experts, experts)});
    some.expert_scales = copies->expert_scales;
    some.zero_points = copies->zero_points;
    some.group_index = copies->group_index;
    some.input_scales = copies->input_scales;
    some.biases = copies->biases;
    some.owner = copies;
    return some;
}

void Weights::copy_rows(int64_t index, std::span<std::byte> out) const {
    validate();
    check_expert_bytes(out, format, shape);
    const RowLayout rows(*this);
    rows.copy_rows(reinterpret_cast<const uint8_t*>(expert(index).data()), 0, shape.rows, 0, rows.row_bytes,
                   reinterpret_cast<uint8_t*>(out.data()), rows.row_bytes);
}

void Weights::dequantize(std::span<float> out) const {
    validate();
    const int64_t count = shape.rows * shape.cols;
    require(out.data() != nullptr && std::ssize(out) == shape.experts * count, "out has ", out.size(),
            " values, and the weights have shape ", shape);
    for (int64_t e = 0; e < shape.experts; ++e) {
        if (e != 0) allow_interrupt();
        decode_rows(*this, e, 0, out.subspan(e * count, count));
    }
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
    return Bank::packed_bytes(*this, kernel_format(*this));
}

int64_t Weights::packed_bytes(const Context& context, const PackOptions& options) const {
    validate();
    return Bank::packed_bytes(*this, packed_format(*this, context, options));
}

PackedWeights Weights::pack(const Context& context, const PackOptions& options) const {
    validate();
    if (context.state().cache && shape.experts > 1) {
        fail(Status::unsupported,
             "the context has a ram_budget, and only a Checkpoint knows the file that experts are "
             "in: take them from it as they are stored");
    }
    const FormatInfo& kernels = packed_format(*this, context, options);
    const cpu::Device& host = context.state().cpu;
    Bank bank = Bank::pack(*this, kernels, host.packer(kernels), host, options);
    check_device(bank, context);
    if (gpu::Device* gpu = context.state().gpu.get(); gpu != nullptr && gpu->placement() == nullptr) {
        bank.resident = gpu->make_resident(bank);
        bank.memory = {};
        bank.scales = {};
    }
    return PackedWeights(std::make_shared<const Bank>(std::move(bank)));
}

Format PackedWeights::format() const { return bank_->format; }

Shape PackedWeights::shape() const { return bank_->shape; }

int64_t PackedWeights::bytes() const { return bank_->resident ? bank_->resident->bytes() : bank_->bytes(); }

bool PackedWeights::widened() const { return bank_->widened(); }

bool PackedWeights::streams() const { return bank_->stock != nullptr; }

void PackedWeights::unpack(int64_t expert, std::span<std::byte> out) const {
    check_expert(expert, shape());
    check_expert_bytes(out, format(), shape());
    const std::vector<uint8_t> fetched = bank_->resident ? bank_->resident->download(expert) : std::vector<uint8_t>();
    stream::with_expert({bank_.get()}, expert, [&] {
        bank_->copy_rows(expert, {0, shape().rows}, {0, bank_->source.row_bytes},
                         reinterpret_cast<uint8_t*>(out.data()), fetched.data());
    });
}

PackedWeights PackedWeights::with_expert_scales(std::span<const float> scales) const {
    if (bank_->resident) fail(Status::unsupported, "these weights are on a GPU: set expert_scales before packing");
    check_expert_scales(scales, shape());
    const auto bank = std::make_shared<Bank>(*bank_);
    bank->expert_scales.assign(scales.begin(), scales.end());
    return PackedWeights(bank);
}

void PackedWeights::dequantize(int64_t expert, Matrix out, void* stream) const {
    if (!bank_->resident) fail(Status::unsupported, "these weights are packed for the CPU: dequantize their source");
    check_expert(expert, shape());
    check_floats("out", out, shape().rows, shape().cols);
    Staging staging(&bank_->resident->device(), {.stream = stream});
    bank_->resident->dequantize(expert, staging.output("out", out), stream);
    staging.finish();
}

}  // namespace moeq
