#pragma once

#include <memory>
#include <string>

#include "cpu/bank.hpp"
#include "cpu/dispatch.hpp"
#include "moeq/options.hpp"

namespace moeq::cpu {

/// Null if the path has none.
const ProductKernel* product_kernel(const Path& path, Arithmetic arithmetic, const FormatInfo& format);

/// A bank of weights with the kernels chosen for it.
class Projection {
  public:
    Projection(std::shared_ptr<const Bank> bank, const Path& path, const Options& options);

    const Bank& bank() const { return *bank_; }
    const Shape& shape() const { return bank_->shape; }
    Arithmetic arithmetic() const { return arithmetic_; }
    /// What f32 tokens are rounded to before the product; f32 if they are not.
    Precision rounding() const { return rounding_; }

    /// `panel` is one of this expert's.
    void multiply(int64_t expert, const Panel& panel, const Panel& next, const void* const* tokens, int count,
                  TileRow* out) const {
        const bool expand = expands(count);
        (by_rows_ && !expand ? kernel_->multiply_rows
                             : kernel_->multiply)({panel, next, tokens, count, expand, prefetch_, pack_, out});
        if (!bank_->expert_scales.empty()) scale(bank_->expert_scales[expert], count, out);
    }
    std::string explain(int64_t tokens) const;

  private:
    static void scale(float factor, int count, TileRow* out);
    bool expands(int64_t tokens) const {
        return family_ == Kernel::automatic ? tokens > stream_tokens_ : family_ == Kernel::gemm;
    }

    std::shared_ptr<const Bank> bank_;
    const Path* path_;
    Arithmetic arithmetic_;
    Precision rounding_;
    const ProductKernel* kernel_;
    PackBlocks pack_;
    Kernel family_;
    int stream_tokens_;
    bool by_rows_;
    PrefetchStyle prefetch_ = tuning().prefetch;
};

}  // namespace moeq::cpu
