#pragma once

#include "moeq/context.hpp"
#include "support/pages.hpp"

namespace moeq::cli {

/// The best that a context's threads were seen to do, on its CPU path. For a GPU there is only the first: the bytes
/// that a copy reads and writes.
struct Ceilings {
    double read_gbps;    ///< Reading a buffer far larger than the caches.
    double int8_gops;    ///< Multiplying and adding in registers.
    double bf16_gflops;  ///< 0 on a path that has no bf16 instructions.
    double f32_gflops;
};

class CeilingMeter {
  public:
    explicit CeilingMeter(const Context& context);

    /// Medians of this many trials.
    Ceilings measure(int trials) const;

  private:
    Context context_;
    size_t share_;  // of the buffer, for each thread
    Pages buffer_;
};

}  // namespace moeq::cli
