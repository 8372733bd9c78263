#pragma once

#include <array>

#include "cuda/stages.hpp"

namespace moeq::cuda {

/// The order of an expert's matrices. The gate is last, since there may be none.
enum Role { kDown, kUp, kGate };

/// Where some of a layer's experts are.
struct Whereabouts {
    std::array<BankView, 3> views;
    const int32_t* places = nullptr;  ///< As in Slots.
};

/// The launches of an expert layer, wherever its weights are.
class ExpertLayer {
  public:
    /// The layouts are by Role, and must outlive this.
    ExpertLayer(Gpu& gpu, std::span<const BankLayout* const> layouts, const ExpertsConfig& config,
                const Options& options);

    void run(const Whereabouts& where, const ConstMatrix& base, const ConstMatrix& x, const ConstMatrix& ids,
             const ConstMatrix& weights, const Matrix& y, runtime::Stream stream, StageTimer& timer) const;
    std::string explain(int64_t tokens) const;

  private:
    struct Chunk;

    bool gated() const { return projections_.size() > kGate; }
    bool wants_matvec(const Load& load) const;
    void run_matvec(Chunk& chunk) const;
    void run_gemm(Chunk& chunk) const;

    Gpu& gpu_;
    std::vector<Projection> projections_;
    Activation activation_;
    bool weight_before_expert_;
};

}  // namespace moeq::cuda
