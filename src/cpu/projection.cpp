#include "cpu/projection.hpp"

#include "formats/registry.hpp"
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
               !options.batch_invariant) {
    if (options.kernel == Kernel::matvec) {
        stream_tokens_ = INT64_MAX;
        return;
    }
    const bool automatic = options.kernel == Kernel::automatic;
    if (matrix_.product != nullptr) matrix_tokens_ = automatic ? path.matrices[matrix_.arithmetic]->least_tokens : 1;
    if (automatic) {
        constexpr int kMostTokensAlongRows = 4;  // with more, transposing the weights pays
        int streamed = vector_.product->cheap_codes ? tuning().cheap_stream_tokens : vector_.product->stream_tokens;
        if (by_rows_) streamed = std::min(vector_.product->stream_tokens, kMostTokensAlongRows);
        stream_tokens_ = std::min<int64_t>(streamed, matrix_tokens_ - 1);
    }
}

void Projection::scale(float factor, int count, TileRow* out) {
    for (TileRow& row : std::span(out, count)) {
        for (float& value : row.values) value *= factor;
    }
}

std::string Projection::explain(int64_t tokens) const {
    tokens = std::max<int64_t>(tokens, 1);
    const Method& used = method(std::min<int64_t>(tokens, INT32_MAX));
    const bool rounds = used.arithmetic == kFloat && rounding_ != Precision::f32;
    return concat(path_->name, expands(tokens) ? " gemm " : " matvec ", bank_->format.name(), " x ",
                  precision_name(rounds ? rounding_ : kPrecisions[used.arithmetic]), rounds ? " held in f32" : "",
                  used.stacked ? " in tiles" : "", bank_->packed ? ", packed" : ", not repacked",
                  by_rows_ && !expands(tokens) ? ", along rows" : "");
}

}  // namespace moeq::cpu
