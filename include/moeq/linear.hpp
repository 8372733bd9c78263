#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "moeq/export.h"
#include "moeq/matrix.hpp"
#include "moeq/options.hpp"
#include "moeq/weights.hpp"

namespace moeq {

struct LinearState;

/// A matrix product, with one matrix or with a matrix of a bank picked for each slot.
///
/// Copies share the weights, and any number of threads may call at once.
class MOEQ_API Linear {
  public:
    explicit Linear(const Operand& weights, const Options& options = {});

    /// Dense. x: [tokens, cols]. y: [tokens, rows].
    void operator()(ConstMatrix x, Matrix y, const CallOptions& call = {}) const;
    /// Indexed. ids: [tokens, slots]. x: [tokens, cols] or [tokens * slots, cols]. y: [tokens * slots, rows].
    /// An id of -1 gives a row of zeros.
    void operator()(ConstMatrix x, ConstMatrix ids, Matrix y, const CallOptions& call = {}) const;

    Shape shape() const;
    /// The kernel that would run for a matrix that gets this many tokens.
    std::string explain(int64_t tokens) const;

  private:
    std::shared_ptr<const LinearState> state_;
};

/// Dense products of one input, which is quantized once, in one parallel region.
class MOEQ_API LinearGroup {
  public:
    explicit LinearGroup(std::span<const Operand> weights, const Options& options = {});

    /// x: [tokens, cols]. y[i]: [tokens, rows of matrix i].
    void operator()(ConstMatrix x, std::span<const Matrix> y, const CallOptions& call = {}) const;

    size_t size() const;
    Shape shape(size_t index) const;
    /// A line for each matrix.
    std::string explain(int64_t tokens) const;

  private:
    std::shared_ptr<const LinearState> state_;
};

}  // namespace moeq
