#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "moeq/context.hpp"
#include "moeq/export.h"
#include "moeq/format.hpp"
#include "moeq/matrix.hpp"

namespace moeq {

struct Bank;
class PackedWeights;

/// `experts` matrices that each take `cols` inputs to `rows` outputs. A dense matrix has one expert.
struct Shape {
    int64_t experts = 1;
    int64_t rows = 0;
    int64_t cols = 0;

    friend bool operator==(const Shape&, const Shape&) = default;
};

/// The rows and columns that share one of `Weights::scales`. 0 is the format's default.
struct BlockShape {
    int64_t rows = 0;
    int64_t cols = 0;

    friend bool operator==(const BlockShape&, const BlockShape&) = default;
};

/// The values are those of `moeq_scale_type`. E8M0 is 2^(byte - 127), and NaN for 255.
enum class ScaleType { f32 = 0, f16 = 1, bf16 = 2, e8m0 = 3, e4m3 = 4 };

constexpr int64_t size_of(ScaleType type) {
    if (type == ScaleType::f32) return 4;
    return type == ScaleType::f16 || type == ScaleType::bf16 ? 2 : 1;
}

/// A view of scales that are stored apart: [experts, ceil(rows / block.rows), ceil(cols / block.cols)].
struct Scales {
    ScaleType type = ScaleType::f32;
    /// All experts in one buffer, or one buffer for each.
    std::span<const std::byte> data = {};
    std::vector<std::span<const std::byte>> expert_data = {};
    /// In bytes; 0 if there are no gaps.
    int64_t expert_stride = 0;
    int64_t row_stride = 0;
    int64_t col_stride = 0;

    Scales() = default;
    Scales(ScaleType type, std::span<const std::byte> data) : type(type), data(data) {}
    Scales(const float* values, size_t count) : data(std::as_bytes(std::span(values, count))) {}
    Scales(std::span<const float> values) : Scales(values.data(), values.size()) {}
    Scales(const std::vector<float>& values) : Scales(values.data(), values.size()) {}

    bool empty() const { return data.empty() && expert_data.empty(); }
};

/// The order of a matrix's blocks. The values are those of `moeq_layout`.
enum class Layout {
    rows = 0,
    columns = 1,  ///< Transposed, a block at a time: [cols, rows] floats, or GPTQ's words of 8 columns.
    awq = 2,      ///< int4 as [cols, rows / 8] words, whose nibbles are rows 0, 2, 4, 6, 1, 3, 5, 7.
};

struct PackOptions {
    /// Called on the packing thread with each range of the source that is no longer needed, so that a loader can
    /// release its pages or show progress. An exception stops the packing.
    std::function<void(std::span<const std::byte> source)> consumed = {};
    /// Lets IQ1, IQ2 and IQ3 take 22 to 55% more memory, where the context's CPU is then much faster. Results are the
    /// same to the bit. Ask `has_room_to_widen` about the whole model first.
    bool widen = false;
};

/// A view of weights as a checkpoint has them: by default, `rows` rows of `format.row_bytes(cols)` bytes an expert.
struct MOEQ_API Weights {
    Format format = {};
    Shape shape = {};
    /// All experts, in one buffer. Any alignment will do.
    std::span<const std::byte> data = {};
    /// Bytes from one expert to the next in `data`; 0 if they are back to back.
    int64_t expert_stride = 0;
    /// In place of `data`: one buffer for each expert.
    std::vector<std::span<const std::byte>> expert_data = {};
    Layout layout = Layout::rows;
    /// Bytes from a block to the one in the next row, and to the next one in its row; 0 if there are no gaps.
    int64_t row_stride = 0;
    int64_t col_stride = 0;
    /// If `format.has_block_scales()`.
    Scales scales = {};
    /// fp8_block: any rows by a multiple of 32 columns. Integers: 1 by the group size. Others have only one.
    BlockShape block = {};
    /// Optional, in any format: [experts], a factor for each matrix, such as NVFP4's second-level scale.
    std::span<const float> expert_scales = {};
    /// Optional, for int4, uint5, uint6 and uint8: the code that means zero, in place of the middle one. A byte for
    /// each scale, with no gaps.
    std::span<const uint8_t> zero_points = {};
    /// Optional, for int4: each column's group, [cols] or [experts, cols].
    std::span<const int32_t> group_index = {};
    /// Optional: whatever keeps the bytes alive. An operator that does not repack holds on to it.
    std::shared_ptr<const void> owner = {};
    /// Optional, in any format: [cols] or [experts, cols], a factor for each input, such as ModelOpt's
    /// `pre_quant_scale`. It is applied before the input is rounded. Only for the CPU.
    std::span<const float> input_scales = {};
    /// Optional, in place of `zero_points`: weight = scale * code + bias. One for each scale, of its type, with no
    /// gaps.
    std::span<const std::byte> biases = {};
    /// Optional, in any format: after `input_scales`, each run of this many inputs is multiplied by Sylvester's
    /// Hadamard matrix, over the square root of its size. A power of two. Only for the CPU.
    int64_t hadamard_block = 0;

    /// Throws unless the fields agree with each other.
    void validate() const;
    /// The bytes of one expert.
    std::span<const std::byte> expert(int64_t index) const;
    /// A view of these experts, in this order.
    Weights select(std::span<const int32_t> experts) const;
    /// Writes one expert's bytes in `Layout::rows`, with no gaps.
    void copy_rows(int64_t index, std::span<std::byte> out) const;
    /// Decodes everything into `out`, [experts, rows, cols].
    void dequantize(std::span<float> out) const;
    /// Decodes one expert's rows from `first_row` on, as many as `out` holds.
    void dequantize(int64_t expert, int64_t first_row, std::span<float> out) const;
    /// The memory that `pack` would take.
    int64_t packed_bytes() const;
    int64_t packed_bytes(const Context& context, const PackOptions& options) const;
    /// The result is on the context's CUDA device, if it has one and no budget.
    PackedWeights pack(const Context& context = {}, const PackOptions& options = {}) const;
};

/// Weights in the kernels' layout, with no need of their source. Copies and operators share the memory.
class MOEQ_API PackedWeights {
  public:
    Format format() const;
    Shape shape() const;
    /// The memory held.
    int64_t bytes() const;
    /// Whether `PackOptions::widen` took effect.
    bool widened() const;
    /// Whether they come from `ExpertCache::stream`. Then `bytes` counts only what is held besides the cache.
    bool streams() const;
    /// Writes one expert's original bytes, as `Weights::copy_rows` does.
    void unpack(int64_t expert, std::span<std::byte> out) const;
    /// The same memory with these as its `Weights::expert_scales`, for a host that learns them after packing. Not for
    /// weights on a GPU.
    PackedWeights with_expert_scales(std::span<const float> scales) const;
    /// For weights on a GPU: decodes one expert there. out: [rows, cols] of f32, f16 or bf16.
    void dequantize(int64_t expert, Matrix out, void* stream = nullptr) const;

    /// Internal.
    explicit PackedWeights(std::shared_ptr<const Bank> bank) : bank_(std::move(bank)) {}
    const std::shared_ptr<const Bank>& bank() const { return bank_; }

  private:
    std::shared_ptr<const Bank> bank_;
};

/// What operators are built from.
using Operand = std::variant<Weights, PackedWeights>;

}  // namespace moeq
