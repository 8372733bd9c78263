#include "cpu/projection.hpp"

#include "formats/registry.hpp"
#include "support/errors.hpp"

namespace moeq::cpu {
namespace {

constexpr const char* kArithmeticNames[kArithmetics] = {"int8", "bf16", "f32"};

/// Weights are never requantized, so an arithmetic only has kernels for the formats that it holds exactly.
Arithmetic choose_arithmetic(const Path& path, Format format, Precision precision) {
    for (const Arithmetic narrow : {kInt8, kBf16}) {
        if (precision != Precision::f32 && product_kernel(path, narrow, format) != nullptr) return narrow;
    }
    return kFloat;
}

}  // namespace

const ProductKernel* product_kernel(const Path& path, Arithmetic arithmetic, Format format) {
    if (path.arithmetics[arithmetic] == nullptr) return nullptr;
    const ProductKernel& kernel = path.arithmetics[arithmetic]->products[format.info().index()];
    return kernel.multiply != nullptr ? &kernel : nullptr;
}

Projection::Projection(std::shared_ptr<const Bank> bank, const Path& path, const Options& options)
    : bank_(std::move(bank)),
      path_(&path),
      arithmetic_(choose_arithmetic(path, bank_->format, options.precision)),
      kernel_(product_kernel(path, arithmetic_, bank_->format)),
      pack_(path.common->packers[bank_->format.info().index()].blocks),
      family_(options.kernel),
      by_rows_(kernel_->multiply_rows != nullptr && !bank_->packed && !options.batch_invariant) {}

std::string Projection::explain(int64_t tokens) const {
    return concat(path_->name, expands(tokens) ? " gemm " : " matvec ", bank_->format.name(), " x ",
                  kArithmeticNames[arithmetic_], bank_->packed ? ", packed" : ", not repacked",
                  by_rows_ && !expands(tokens) ? ", along rows" : "");
}

}  // namespace moeq::cpu
