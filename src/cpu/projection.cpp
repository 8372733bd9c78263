#include "cpu/projection.hpp"

#include <cmath>
#include <cstring>

#include "formats/registry.hpp"
#include "formats/scalars.hpp"
#include "support/errors.hpp"

namespace moeq::cpu {
namespace {

constexpr Precision kPrecisions[kArithmetics] = {Precision::int8, Precision::bf16, Precision::f32};

bool allows(Precision precision, Arithmetic narrow) {
    return precision == Precision::automatic || precision == Precision::int8 || precision == kPrecisions[narrow];
}

/// Weights are never requantized, so an arithmetic only has kernels for the formats that it holds exactly.
Method choose_vector(const Path& path, const FormatInfo& format, Precision precision) {
    for (const Arithmetic narrow : {kInt8, kBf16}) {
        const ProductKernel* product = allows(precision, narrow) ? product_kernel(path, narrow, format) : nullptr;
        if (product != nullptr) return {narrow, path.arithmetics[narrow], product};
    }
    return {kFloat, path.arithmetics[kFloat], product_kernel(path, kFloat, format)};
}

/// It has no product if the path has none that the options allow.
Method choose_matrix(const Path& path, const FormatInfo& format, const Options& options) {
    for (const Arithmetic narrow : {kInt8, kBf16}) {
        const MatrixKernels* kernels = path.matrices[narrow];
        if (kernels == nullptr || !allows(options.precision, narrow)) continue;
        const ProductKernel& product = kernels->products[format.index()];
        if (product.multiply != nullptr && !(kernels->stacked && options.batch_invariant)) {
            return {narrow, kernels, &product, kernels->stacked};
        }
    }
    return {};
}

/// Codes and their block scales reach 2^12, so with this no sum of 2^24 columns overflows.
constexpr float kShrink = 0x1p-36F;

/// Without a branch for each value.
bool is_finite(const TileRow& row) {
    uint32_t carries = 0;
    for (const float value : row.values) carries |= (std::bit_cast<uint32_t>(value) & 0x7F800000) + 0x00800000;
    return carries >> 31 == 0;
}

void scale(TileRow& row, float factor) {
    for (float& value : row.values) value *= factor;
}

/// Of one step of a prepared token.
void shrink(Arithmetic arithmetic, uint8_t* step) {
    const int first = arithmetic == kInt8 ? offsetof(QuantizedBlock, scale) : 0;
    const int end = arithmetic == kInt8 ? offsetof(QuantizedBlock, pair_sums) : kStepBytes[arithmetic];
    for (uint8_t* at = step + first; at < step + end; at += arithmetic == kBf16 ? 2 : 4) {
        arithmetic == kBf16 ? store(at, f32_to_bf16(bf16_to_f32(load<uint16_t>(at)) * kShrink))
                            : store(at, load<float>(at) * kShrink);
    }
}

}  // namespace

const ProductKernel* product_kernel(const Path& path, Arithmetic arithmetic, const FormatInfo& format) {
    for (const ArithmeticKernels* some = path.arithmetics[arithmetic]; some != nullptr; some = some->lender) {
        const ProductKernel& kernel = some->products[format.index()];
        if (kernel.multiply != nullptr) return &kernel;
    }
    return nullptr;
}

Projection::Projection(std::shared_ptr<const Bank> bank, const Path& path, const Options& options)
    : bank_(std::move(bank)),
      path_(&path),
      vector_(choose_vector(path, *bank_->kernels, options.precision)),
      matrix_(choose_matrix(path, *bank_->kernels, options)),
      rounding_(vector_.arithmetic == kFloat ? std::max(options.precision, Precision::f32) : Precision::f32),
      pack_(path.common->packers[bank_->kernels->index()].blocks),
      by_rows_(vector_.product->multiply_rows != nullptr && !bank_->packed && bank_->source.order == Layout::rows &&
               !options.batch_invariant),
      scaled_last_(!bank_->expert_scales.empty() ||
                   (bank_->format.has_block_scales() && bank_->format.info().encoding == nullptr)) {
    if (options.kernel == Kernel::matvec) {
        stream_tokens_ = vector_.product->stream_tokens != 0 ? INT64_MAX : 0;
        return;
    }
    const bool automatic = options.kernel == Kernel::automatic;
    if (matrix_.product != nullptr) matrix_tokens_ = automatic ? tuning().matrix_tokens[matrix_.arithmetic] : 1;
    if (automatic) {
        int streamed = vector_.product->cheap_codes ? tuning().cheap_stream_tokens : vector_.product->stream_tokens;
        if (by_rows_) streamed = std::min(vector_.product->stream_tokens, tuning().tokens_along_rows);
        stream_tokens_ = std::min<int64_t>(streamed, matrix_tokens_ - 1);
    }
}

void Projection::finish(int64_t expert, Multiply product, const PanelProduct& job) const {
    for (int t = 0; t < job.count; ++t) {
        const bool shrunk = !is_finite(job.out[t]) && multiply_shrunk(product, job, t);
        if (!bank_->expert_scales.empty()) scale(job.out[t], bank_->expert_scales[expert]);
        if (shrunk) scale(job.out[t], 1 / kShrink);
    }
}

/// Multiplies one token again, made smaller. Only a token above about 1e33, or one with NaN, comes here.
bool Projection::multiply_shrunk(Multiply product, const PanelProduct& job, int token) const {
    const Method& used = method(job.count);
    const int64_t steps = ceil_div(shape().cols, kStepCols), step_bytes = kStepBytes[used.arithmetic];
    const auto* first = static_cast<const uint8_t*>(job.tokens[used.stacked ? 0 : token]);
    // Nothing may throw in a parallel region.
    const std::unique_ptr<TileRow[]> room(
        new (std::nothrow) TileRow[ceil_div(steps * step_bytes + kStackOvershoot, int64_t{sizeof(TileRow)})]());
    if (!room) return false;
    auto* copy = reinterpret_cast<uint8_t*>(room.get());
    for (int64_t step = 0; step < steps; ++step) {
        std::memcpy(copy + step * step_bytes, first + (used.stacked ? step * job.count + token : step) * step_bytes,
                    step_bytes);
        shrink(used.arithmetic, copy + step * step_bytes);
    }
    const void* const only = copy;
    product({job.panel, job.panel, &only, 1, job.expand, job.prefetch, job.pack, &job.out[token]});
    return true;
}

std::string Projection::explain(int64_t tokens) const {
    tokens = std::max<int64_t>(tokens, 1);
    const Method& used = method(std::min<int64_t>(tokens, INT32_MAX));
    const bool rounds = used.arithmetic == kFloat && rounding_ != Precision::f32;
    return concat(path_->name, expands(tokens) ? " gemm " : " matvec ", bank_->format.name(), " x ",
                  precision_name(rounds ? rounding_ : kPrecisions[used.arithmetic]), rounds ? " held in f32" : "",
                  used.stacked ? " in tiles" : "",
                  bank_->stock ? ", streamed" : (bank_->packed ? ", packed" : ", not repacked"),
                  bank_->widened() ? " and widened" : "", by_rows_ && !expands(tokens) ? ", along rows" : "");
}

}  // namespace moeq::cpu
