#pragma once

#include <span>
#include <string>

#include "cuda/bank.hpp"

namespace moeq::cuda {

/// The size of one call's products.
struct Load {
    int64_t slots;
    int64_t experts;

    /// An upper bound on the plan's rows.
    int64_t rows() const { return round_up(slots + (kGroupRows - 1) * (std::min(slots, experts) - 1), kGroupRows); }
};

/// How one launch of a GEMM is cut.
struct Tiling {
    KernelOf<GemmJob> kernel;
    int blocks;
    int warps;
    int shared_bytes;
    int row_blocks;
    int splits;
    int chunks_per_split;
    int token_stages;
    int weight_stages;
};

/// What an operator's options say of its kernels.
struct Choices {
    Precision precision;
    Kernel kernel;
    bool batch_invariant = false;

    static Choices of(const Options& options) { return {options.precision, options.kernel, options.batch_invariant}; }
};

/// A bank with the kernels chosen for it.
class Projection {
  public:
    /// The layout must outlive this.
    Projection(const Gpu& gpu, const BankLayout& layout, std::span<const float> bias, const Choices& choices);

    /// Products that read the same tokens need them held in the same way.
    bool holds_like(const Projection& other) const;
    void agree_with(Projection& other);

    const BankLayout& layout() const { return *layout_; }
    const Shape& shape() const { return layout_->shape; }
    const FormatKernels& kernels() const { return kernels_; }
    Finish finish() const;
    Held held() const { return held_; }
    /// What tokens are rounded to on their way to being held; f32 if that is all.
    Precision rounding() const { return rounding_; }
    /// Whether a gated GEMM with this tiling can write the tokens of `next`.
    bool can_feed(const Projection& next, const Tiling& tiling) const;
    /// Whether one launch can take both.
    bool matches(const Projection& other) const {
        return kernels_.matvec == other.kernels_.matvec && layout_->side() == other.layout_->side();
    }

    bool wants_matvec(const Load& load) const;
    /// Of products that share a plan.
    static int longest_run(std::span<const Projection> all, const Load& load);
    /// For a launch with this many banks like this one.
    Tiling tiling(const Load& load, int longest_run, int banks) const;
    std::string explain(const Load& load, bool matvec) const;

  private:
    /// In the first of these that the GPU's features allow, or else in f32.
    void hold_in(std::initializer_list<Held> wanted);
    int longest_run(const Load& load) const;
    const GemmKernel& gemm_for(int longest_run) const;

    const Gpu* gpu_;
    const BankLayout* layout_;
    FormatKernels kernels_;
    runtime::Memory bias_;
    Precision precision_;
    Kernel family_;
    bool batch_invariant_;
    Held held_ = Held::f32;
    Precision rounding_ = Precision::f32;
};

}  // namespace moeq::cuda
