#pragma once

// The stages that a layer is made of, for one chunk of tokens. Each `carve` takes scratch, and its pointers are the
// host's. The others queue dispatches, which `finish` runs in one command buffer.

#include <cstring>

#include "metal/projection.hpp"
#include "moeq/activation.hpp"
#include "support/scratch.hpp"

namespace moeq::metal {

/// What a product does besides multiplying. Each may be null.
struct Fusion {
    const Projection* gate = nullptr;
    const Activation* activation = nullptr;
    const float* input_weights = nullptr;
};

class Stages {
  public:
    /// With no data in `ids`, it is [tokens, 1] and all go to expert 0. There may be `products` gathers and as many
    /// products. `layout(*this, carver)` is called twice, as by a ScratchPool.
    template <class Layout>
    Stages(Gpu& gpu, const Method& method, const ConstMatrix& ids, int64_t experts, int products, StageTimes* times,
           Layout layout)
        : gpu_(gpu),
          turn_(gpu.take_turn()),
          method_(method),
          times_(times),
          matvec_(method.wants_matvec(ids.rows * ids.cols, experts)) {
        plan_.slots = static_cast<int>(ids.rows * ids.cols);
        plan_.experts = static_cast<int>(experts);
        plan_.grid_count = 2 * products;
        const auto lay_out = [&](Carver carver) {
            carve_plan(carver);
            layout(*this, carver);
            return carver.used();
        };
        const size_t bytes = lay_out(Carver());
        scratch_ = gpu.scratch(bytes);
        if (gpu.probe().sink) std::memset(scratch_.pages.data(), 0, bytes);
        lay_out(Carver(scratch_.pages.data()));
        copy_ids(ids);
    }

    /// The input of `reader`, for a source with this many rows.
    msl::Operands carve_operands(Carver& carver, const Projection& reader, int64_t sources) const;

    void plan();
    /// `source` is in the scratch, with no gaps.
    void gather(const ConstMatrix& source, const msl::Operands& out);
    /// out: [slot][row]
    void multiply(const Projection& matrix, const msl::Operands& in, float* out, const Fusion& fusion = {});
    /// Each row of `out`, which is in the scratch, has the same number of slots. `weights` and `base` may be null.
    void combine(const float* products, const float* weights, const float* base, const Matrix& out);
    /// If the call is timed, runs what is queued, and adds its time to the stage.
    void lap(double StageTimes::* stage);
    /// Returns the GPU's seconds.
    double finish();

    /// These give the probe what `finish` has left.
    void record_plan() const;
    void record(const char* name, const msl::Operands& operands) const;

  private:
    void carve_plan(Carver& carver);
    void copy_ids(const ConstMatrix& ids);
    int64_t most_tiles() const;
    int64_t rows_for(int64_t sources) const;
    msl::Plan plan_on_gpu() const;
    msl::Operands on_gpu(msl::Operands operands) const;
    Variant variant() const { return {.tile_tokens = method_.tile_tokens, .operand_bytes = method_.operand_bytes}; }
    runtime::Dispatch& queue(const char* kernel, const Variant& variant, std::vector<std::byte> job, int64_t width,
                             int64_t height, int simds, int shared_bytes = 16);
    /// Makes its height the number of tiles, which only the GPU knows.
    void for_each_tile(runtime::Dispatch& dispatch);

    Gpu& gpu_;
    std::unique_lock<std::mutex> turn_;
    Method method_;
    StageTimes* times_;
    bool matvec_;
    Memory scratch_;
    int32_t* ids_ = nullptr;
    msl::Plan plan_ = {};
    int grids_used_ = 0;
    std::vector<runtime::Dispatch> queued_;
};

}  // namespace moeq::metal
