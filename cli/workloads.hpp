#pragma once

#include <functional>
#include <memory>
#include <string>

#include "commands.hpp"
#include "terminal.hpp"

namespace moeq::cli {

/// A copy of a matrix where a context's kernels read it.
struct Placed {
    std::shared_ptr<void> memory;
    Matrix matrix;

    Placed(const Context& context, const ConstMatrix& dense);
};

/// One call to time.
struct Call {
    std::function<void(const CallOptions&)> run;
    int64_t weight_bytes;  ///< Of the experts that it uses.
    int64_t operations;    ///< Multiplies and adds.
};

/// Something to time. Consecutive calls read different weights, so that these come from DRAM.
class Workload {
  public:
    virtual ~Workload() = default;

    /// Draws the routing for a call from x to y, both with a row for each token.
    virtual Call next(ConstMatrix x, Matrix y) = 0;

    /// If its experts are streamed.
    virtual std::optional<CacheStats> cache_stats() const { return {}; }

    std::string description;
    std::string kernels;  ///< As `explain` gives them for many tokens, where the arithmetic ceiling matters.
    int64_t inputs = 0;
    int64_t outputs = 0;
    /// How many such layers the model has, and how many take turns here.
    int64_t model_layers = 1;
    int64_t timed_layers = 1;
    int64_t packed_bytes = 0;
    double pack_seconds = 0;
    /// Too few weights to be sure that they come from DRAM.
    bool may_be_cached = false;
};

std::unique_ptr<Workload> make_workload(const BenchArguments& arguments, const Options& options,
                                        const Progress& progress);

}  // namespace moeq::cli
