#pragma once

#include <functional>
#include <memory>

#include "moeq/pending.hpp"

namespace moeq {

/// Runs a context's submitted calls in order, on a thread that starts with the first of them.
class SubmissionQueue {
  public:
    SubmissionQueue();
    ~SubmissionQueue();

    /// `call` is destroyed with the result, never on the queue's thread, so it may own the context.
    Pending submit(std::function<void()> call);

  private:
    class Thread;

    std::unique_ptr<Thread> thread_;
};

}  // namespace moeq
