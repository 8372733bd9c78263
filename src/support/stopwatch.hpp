#pragma once

#include <chrono>
#include <utility>

#include "moeq/options.hpp"

namespace moeq {

using Clock = std::chrono::steady_clock;

/// Divides the time since its creation among the stages of a call.
class Stopwatch {
  public:
    explicit Stopwatch(StageTimes* times) : times_(times) {}

    void lap(double StageTimes::* stage, Clock::time_point end = Clock::now()) {
        const std::chrono::duration<double> spent = end - std::exchange(start_, end);
        if (times_ != nullptr) times_->*stage += spent.count();
    }

  private:
    StageTimes* times_;
    Clock::time_point start_ = Clock::now();
};

}  // namespace moeq
