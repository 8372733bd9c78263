#pragma once

#include <memory>

#include "moeq/export.h"

namespace moeq {

/// A call that has been submitted. Copies refer to one call, and the last to be destroyed waits for it.
class MOEQ_API Pending {
  public:
    /// Whether `wait` would return at once.
    bool ready() const;
    /// Returns when the output is written, or throws what the call threw. It may be repeated.
    void wait() const;

    /// Internal.
    struct State;
    explicit Pending(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  private:
    std::shared_ptr<const State> state_;
};

}  // namespace moeq
