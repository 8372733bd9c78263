#pragma once

#include "cuda/stages.hpp"

namespace moeq::cuda {

/// Products of the same tokens with each of some banks.
class Linear final : public gpu::Linear {
  public:
    Linear(Gpu& gpu, std::vector<std::shared_ptr<const Resident>> banks, const Choices& choices);

    void run(const ConstMatrix& x, const ConstMatrix& ids, std::span<const Matrix> outputs,
             const CallOptions& call) const override;
    std::string explain(size_t index, int64_t tokens) const override;

  private:
    bool wants_matvec(const Load& load) const;
    /// Slot s goes to row `first_output + s` of each output.
    void run_gemm(Stages& stages, const ConstMatrix& x, std::span<const Matrix> outputs, int64_t first_output,
                  runtime::Stream stream, StageTimer& timer) const;

    Gpu& gpu_;
    std::vector<std::shared_ptr<const Resident>> banks_;
    std::vector<Projection> projections_;
};

}  // namespace moeq::cuda
