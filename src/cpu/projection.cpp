#include "cpu/projection.hpp"

#include "formats/registry.hpp"
#include "support/errors.hpp"

namespace moeq::cpu {

// Float weights are never requantized, so they meet f32 activations even where int8 is allowed.
Projection::Projection(std::shared_ptr<const Bank> bank, const Path& path, const Options& options)
    : bank_(std::move(bank)),
      path_(&path),
      arithmetic_(bank_->format.info().integer && options.precision != Precision::f32 ? kInt8 : kFloat),
      kernel_(&path.formats[bank_->format.info().index()].products[arithmetic_]),
      family_(options.kernel),
      by_rows_(kernel_->multiply_rows != nullptr && !bank_->packed && !options.batch_invariant) {}

std::string Projection::explain(int64_t tokens) const {
    return concat(path_->name, expands(tokens) ? " gemm " : " matvec ", bank_->format.name(), " x ",
                  arithmetic_ == kInt8 ? "int8" : "f32", bank_->packed ? ", packed" : ", not repacked",
                  by_rows_ && !expands(tokens) ? ", along rows" : "");
}

}  // namespace moeq::cpu
