#pragma once

#include "moeq/context.hpp"

namespace moeq::cli {

/// The best that a context's threads were seen to do, on its CPU path.
struct Ceilings {
    double read_gbps;    ///< Reading a buffer far larger than the caches.
    double int8_gops;    ///< Multiplying and adding in registers.
    double f32_gflops;
};

Ceilings measure_ceilings(const Context& context);

}  // namespace moeq::cli
