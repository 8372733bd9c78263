#include "cpu/projection.hpp"

#include "formats/registry.hpp"
#include "support/errors.hpp"

namespace moeq::cpu {
namespace {

constexpr Precision kPrecisions[kArithmetics] = {Precision::int8, Precision::bf16, Precision::f32};

/// Weights are never requantized, so an arithmetic only has kernels for the formats that it holds exactly.
Arithmetic choose_arithmetic(const Path& path, const FormatInfo& format, Precision precision) {
    const bool narrowest = precision == Precision::automatic || precision == Precision::int8;
    for (const Arithmetic narrow : {kInt8, kBf16}) {
        const bool allowed = narrowest || precision == kPrecisions[narrow];
        if (allowed && product_kernel(path, narrow, format) != nullptr) return narrow;
    }
    return kFloat;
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
      arithmetic_(choose_arithmetic(path, *bank_->kernels, options.precision)),
      rounding_(arithmetic_ == kFloat ? std::max(options.precision, Precision::f32) : Precision::f32),
      kernel_(product_kernel(path, arithmetic_, *bank_->kernels)),
      pack_(path.common->packers[bank_->kernels->index()].blocks),
      family_(options.kernel),
      stream_tokens_(kernel_->cheap_codes ? tuning().cheap_stream_tokens : kernel_->stream_tokens),
      by_rows_(kernel_->multiply_rows != nullptr && !bank_->packed && bank_->source.order == Layout::rows &&
               !options.batch_invariant) {}

void Projection::scale(float factor, int count, TileRow* out) {
    for (TileRow& row : std::span(out, count)) {
        for (float& value : row.values) value *= factor;
    }
}

std::string Projection::explain(int64_t tokens) const {
    const bool rounds = rounding_ != Precision::f32;
    return concat(path_->name, expands(tokens) ? " gemm " : " matvec ", bank_->format.name(), " x ",
                  precision_name(rounds ? rounding_ : kPrecisions[arithmetic_]), rounds ? " held in f32" : "",
                  bank_->packed ? ", packed" : ", not repacked", by_rows_ && !expands(tokens) ? ", along rows" : "");
}

}  // namespace moeq::cpu
