#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "gpu/device.hpp"
#include "support/interrupts.hpp"

namespace moeq {

/// Brings the arguments of one call to a GPU, if they are not there, and its results back. With no GPU, or one that
/// shares the host's memory, it does nothing. Matrices must have passed their checks.
class Staging {
  public:
    Staging(const gpu::Device* device, const CallOptions& call);

    /// Whether the CPU can read it.
    bool on_host(const char* name, const ConstMatrix& matrix) const;
    /// An input that overlaps one of `written` is copied too: kernels write some outputs before they read all inputs.
    ConstMatrix input(const char* name, const ConstMatrix& matrix, std::span<const Matrix> written = {});
    Matrix output(const char* name, const Matrix& matrix);
    /// Waits if the host's memory had a part in the call.
    void finish();
    /// Memory on the GPU for the rest of the call.
    Matrix borrow_like(const ConstMatrix& matrix);

  private:
    const gpu::Device* device_;
    void* stream_;
    std::optional<InterruptScope> uninterrupted_;  // a GPU's call holds locks that the host's handler may need
    bool waits_ = false;
    std::vector<std::shared_ptr<void>> borrowed_;
    std::vector<std::pair<Matrix, Matrix>> results_;  // on the host, and on the GPU
};

}  // namespace moeq
