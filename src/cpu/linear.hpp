#pragma once

#include <span>
#include <vector>

#include "cpu/batch.hpp"
#include "cpu/projection.hpp"
#include "support/stopwatch.hpp"

namespace moeq::cpu {

/// Products of the same tokens with each of some banks.
struct LinearLayer {
    std::vector<Projection> projections;

    int64_t scratch_per_row() const;

    /// One chunk, in one parallel region. The rows of x share the slots equally, and slot s goes to row
    /// `first_output + s` of each output. All of x is read before any output is written.
    void run(Device& device, ConstMatrix x, const Assignment& assignment, std::span<const Matrix> outputs,
             int64_t first_output, Stopwatch& watch) const;
};

}  // namespace moeq::cpu
