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
};

struct PackOptions {
    /// Called on the packing thread with each range of the source that is no longer needed, so that a loader can
    /// release its pages or show progress. An exception stops the packing.
    std::function<void(std::span<const std::byte> source)> consumed = {};
};

/// A view of weights in their checkpoint layout: for each expert, `rows` rows of `format.row_bytes(cols)` bytes.
struct MOEQ_API Weights {
    Format format = {};
    Shape shape = {};
    /// All experts, in one buffer. Any alignment will do.
    std::span<const std::byte> data = {};
    /// Bytes from one expert to the next in `data`; 0 if they are back to back.
    int64_t expert_stride = 0;
    /// In place of `data`: one buffer for each expert.
    std::vector<std::span<const std::byte>> expert_data = {};
    /// fp8_block: [experts, ceil(rows / block.rows), ceil(cols / block.cols)]. Operators keep a copy.
    std::span<const float> scales = {};
    /// fp8_block: powers of two from 32, by default 128 x 128.
    BlockShape block = {};
    /// For grouped integer formats; an error with any other.
    std::span<const std::byte> zero_points = {};
    std::span<const int32_t> group_index = {};
    /// Optional: whatever keeps the bytes alive. An operator that does not repack holds on to it.
    std::shared_ptr<const void> owner = {};

    /// Throws unless the fields agree with each other.
    void validate() const;
    /// The bytes of one expert.
    std::span<const std::byte> expert(int64_t index) const;
    /// Decodes everything into `out`, [experts, rows, cols].
    void dequantize(std::span<float> out) const;
    /// Decodes one expert's rows from `first_row` on, as many as `out` holds.
    void dequantize(int64_t expert, int64_t first_row, std::span<float> out) const;
    /// The memory that `pack` would take.
    int64_t packed_bytes() const;
    PackedWeights pack(const Context& context = {}, const PackOptions& options = {}) const;
};

/// Weights in the kernels' layout, with no need of their source. Copies and operators share the memory.
class MOEQ_API PackedWeights {
  public:
    Format format() const;
    Shape shape() const;
    /// The memory held.
    int64_t bytes() const;
    /// Writes one expert's original bytes.
    void unpack(int64_t expert, std::span<std::byte> out) const;

    /// Internal.
    explicit PackedWeights(std::shared_ptr<const Bank> bank) : bank_(std::move(bank)) {}
    const std::shared_ptr<const Bank>& bank() const { return bank_; }

  private:
    std::shared_ptr<const Bank> bank_;
};

/// What operators are built from.
using Operand = std::variant<Weights, PackedWeights>;

}  // namespace moeq
