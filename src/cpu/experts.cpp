// The expert layer in one parallel region:
//
//   prepare   a task for each token: quantize it, once for all its experts
//   gate/up   a task for each run and panel: both products, the activation, and one prepared step of the down input
//   round     a task for each run of the down input, if that is rotated, or in a precision that the CPU lacks
//   down      every expert's product, added in the order of the plan: see schedule.hpp
//
// A sum has one owner and one order of addition, so the result depends on neither threads nor partitions. All that
// passes between partitions is the prepared down input.

#include "cpu/experts.hpp"

#include <cstring>
#include <memory>

#include "cpu/down_stage.hpp"
#include "cpu/tokens.hpp"

namespace moeq::cpu {
namespace {

PreparedTokens inputs_of(const ExpertLayer& layer, const ConstMatrix& x, int64_t slots) {
    PreparedTokens inputs(x, slots);
    inputs.want(layer.up);
    if (layer.gate) inputs.want(*layer.gate);
    return inputs;
}

/// The vector kernel's arithmetic is never the narrower.
int64_t intermediate_stride(const ExpertLayer& layer) {
    return prepared_stride(layer.down.method(1).arithmetic, layer.down.shape().cols);
}

/// A rotation spans panels, so the down input waits for it in f32.
int64_t unrotated_stride(const ExpertLayer& layer) {
    return layer.down.bank().hadamard_block != 0 ? prepared_stride(kFloat, layer.down.shape().cols) : 0;
}

RunLimit run_limit(const ExpertLayer& layer) {
    RunLimit limit;
    if (layer.gate) limit.fit(*layer.gate);
    limit.fit(layer.up);
    limit.fit(layer.down);
    return limit;
}

class ExpertsRegion {
  public:
    ExpertsRegion(const ExpertLayer& layer, Device& device, ConstMatrix x, const Assignment& assignment,
                  const float* weight_of_row, const float* base, Matrix y)
        : layer_(layer),
          device_(device),
          assignment_(assignment),
          weight_of_row_(weight_of_row),
          inputs_(inputs_of(layer, x, assignment.slots)),
          intermediate_stride_(intermediate_stride(layer)),
          unrotated_stride_(unrotated_stride(layer)),
          runs_(assignment, run_limit(layer).as_probed(device.probe)),
          up_panels_(layer.up.bank().panels()),
          schedule_(device.team, {x.rows, assignment.slots, up_panels_, layer.down.bank().panels(),
                                  intermediate_stride_, layer.gate.has_value()}),
          down_({layer, device, assignment, runs_, schedule_, layer.weight_before_expert ? nullptr : weight_of_row,
                 base, y, intermediate_stride_}) {}

    void run(Stopwatch& watch) {
        const ScratchPool::Lease lease(device_.scratch, [&](Carver& carver) { carve(carver); });
        down_.find_tokens_with_rows();
        runs_.cut();
        if (device_.probe.sink) std::memset(down_.input_of(0), 0, assignment_.slots * intermediate_stride_);
        if (schedule_.gate_apart()) std::uninitialized_value_construct_n(half_done_, runs_.size() * up_panels_);
        const int workers =
            schedule_.start(runs_.size(), layer_.down.rounding() != Precision::f32 || unrotated_stride_ != 0);
        watch.lap(&StageTimes::plan);
        for (int64_t wave = 0; wave < schedule_.waves(); ++wave) {
            if (wave != 0) schedule_.start_wave(wave);
            device_.run(workers, [&](int worker) { work(worker); });
        }
        const Clock::time_point prepared = schedule_.prepare.finished_at();
        watch.lap(&StageTimes::quantize, prepared);
        watch.lap(&StageTimes::gate_up, std::max(prepared, schedule_.gate_up.finished_at()));
        watch.lap(&StageTimes::down);
        const std::span<const int32_t> begins = assignment_.expert_begin;
        device_.probe.record("plan.begins", begins.data(), std::ssize(begins));
        device_.probe.record("plan.slots", assignment_.slot_of_row, begins.back());
        device_.probe.record("intermediate", down_.input_of(0), begins.back() * intermediate_stride_);
    }

  private:
    /// Gate and up read the same tokens, unless input scales set them apart.
    struct Readers {
        PreparedTokens::Reader first, second;
        bool apart;

        PreparedTokens::Reader& of(bool up) { return up && apart ? second : first; }
    };

    /// Where a run's down input goes, and what converts it on the way.
    struct Destination {
        const ArithmeticKernels* kernels;
        uint8_t* first;
        int64_t token_stride;
        int64_t step_stride;

        uint8_t* at(int token, int64_t step) const { return first + token * token_stride + step * step_stride; }
    };

    Destination down_input(const Run& run) const {
        const Method& down = layer_.down.method(run.count);
        const int64_t step_bytes = kStepBytes[down.arithmetic];
        if (down.stacked) return {down.rows, down_.input_of(run.first_row), step_bytes, step_bytes * run.count};
        return {down.rows, down_.input_of(run.first_row), intermediate_stride_, step_bytes};
    }
    Destination unrotated(const Run& run) const {
        return {layer_.down.path().arithmetics[kFloat], unrotated_ + run.first_row * unrotated_stride_,
                unrotated_stride_, kStepBytes[kFloat]};
    }

    void carve(Carver& carver) {
        inputs_.carve(carver, device_.threads * (inputs_.converts_by_run() ? 2 : 1), runs_.longest());
        runs_.carve(carver);
        schedule_.carve(carver);
        const int64_t halves = schedule_.gate_apart() ? up_panels_ * assignment_.slots : 0;
        half_done_ = carver.take<std::atomic<bool>>(halves);
        stored_halves_ = carver.take<TileRow>(2 * halves);
        unrotated_ = carver.take<uint8_t>(assignment_.slots * unrotated_stride_);
        down_.carve(carver);
    }

    void work(int worker) {
        schedule_.prepare.work(worker, [&](Task task, Task) {
            const int64_t token = schedule_.token_to_prepare(task);
            if (token < 0) return down_.link_each_tokens_rows();
            if (down_.has_rows(token)) inputs_.prepare(token);
        });
        Readers readers{{inputs_, assignment_, worker},
                        {inputs_, assignment_, device_.threads + worker},
                        inputs_.converts_by_run()};
        schedule_.gate_up.work(worker, [&](Task task, Task next) {
            if (schedule_.gate_apart()) return gate_or_up(task, next, readers);
            gate_and_up(schedule_.up_place(task), schedule_.up_place(next), readers);
        });
        schedule_.round.work(worker, [&](Task task, Task) { round(runs_[schedule_.run_to_round(task)]); });
        schedule_.products.work(worker, [&](Task task, Task next) { down_.store_product(task, next); });
        schedule_.sums.work(worker, [&](Task task, Task next) {
            schedule_.products_first() ? down_.sum_token(task) : down_.sum_strip(task, next, worker);
        });
    }

    Panel panel_of(const Projection& projection, Place place) const {
        return projection.bank().panel(runs_[place.run].expert, place.panel);
    }

    void multiply_input(const Projection& projection, Place place, const Panel& next, Readers& readers,
                        TileRow* out) const {
        const Run& run = runs_[place.run];
        const void* const* tokens = readers.of(&projection == &layer_.up).gather(projection, run);
        projection.multiply(run.expert, panel_of(projection, place), next, tokens, run.count, out);
    }

    void gate_and_up(Place place, Place next, Readers& readers) const {
        TileRow gate[kLongestRun];
        TileRow up[kLongestRun];
        if (layer_.gate) multiply_input(*layer_.gate, place, panel_of(layer_.up, place), readers, gate);
        multiply_input(layer_.up, place, panel_of(layer_.gate ? *layer_.gate : layer_.up, next), readers, up);
        activate(place, layer_.gate ? gate : nullptr, up);
    }

    void gate_or_up(Task task, Task next, Readers& readers) const {
        const auto projection = [&](Task t) -> auto& {
            return layer_.gate && t.col % 2 == 0 ? *layer_.gate : layer_.up;
        };
        const Place place = schedule_.up_place(task);
        TileRow* const gate = stored_halves_ + 2 * place.panel * assignment_.slots + runs_[place.run].first_row;
        TileRow* const up = gate + assignment_.slots;
        multiply_input(projection(task), place, panel_of(projection(next), schedule_.up_place(next)), readers,
                       task.col % 2 == 0 ? gate : up);
        if (half_done_[place.run * up_panels_ + place.panel].exchange(true, std::memory_order_acq_rel)) {
            activate(place, gate, up);
        }
    }

    void activate(Place place, const TileRow* gate, TileRow* up) const {
        const Run& run = runs_[place.run];
        const Destination to = unrotated_stride_ != 0 ? unrotated(run) : down_input(run);
        to.kernels->activate({
            .activation = &layer_.activation,
            .gate = gate,
            .gate_bias = layer_.gate_bias.at(run.expert, place.panel),
            .up_bias = layer_.up_bias.at(run.expert, place.panel),
            .input_weights = layer_.weight_before_expert ? weight_of_row_ + run.first_row : nullptr,
            .down_input_scales = layer_.down.bank().input_scales_of(run.expert, place.panel * kPanelRows),
            .up = up,
            .count = run.count,
            .out = to.at(0, place.panel),
            .out_stride = static_cast<size_t>(to.token_stride),
        });
    }

    void rotate(const Run& run) const {
        const Destination from = unrotated(run), to = down_input(run);
        const int64_t cols = layer_.down.shape().cols;
        const int64_t at_once = layer_.down.method(run.count).stacked ? kStepCols : cols;
        for (int i = 0; i < run.count; ++i) {
            auto* values = reinterpret_cast<float*>(from.at(i, 0));
            rotate_by_hadamard({values, values + cols}, layer_.down.bank().hadamard_block);
            for (int64_t col = 0; col < cols; col += at_once)
                to.kernels->prepare(values + col, DType::f32, std::min(at_once, cols - col), to.at(i, col / kStepCols));
        }
    }

    void round(const Run& run) const {
        if (unrotated_stride_ != 0) rotate(run);
        if (layer_.down.rounding() == Precision::f32) return;
        for (int i = 0; i < run.count && layer_.down.method(run.count).arithmetic == kFloat; ++i) {
            auto* values = reinterpret_cast<float*>(down_.input_of(run.first_row + i));
            round_activations(layer_.down.rounding(), values, layer_.down.shape().cols);
        }
    }

    const ExpertLayer& layer_;
    Device& device_;
    const Assignment& assignment_;
    const float* weight_of_row_;
    PreparedTokens inputs_;
    int64_t intermediate_stride_;
    int64_t unrotated_stride_;
    Runs runs_;
    int64_t up_panels_;
    ExpertsSchedule schedule_;
    DownStage down_;

    std::atomic<bool>* half_done_ = nullptr;  // [run][panel]
    TileRow* stored_halves_ = nullptr;        // [panel][gate, up][row]
    uint8_t* unrotated_ = nullptr;            // [row]
};

}  // namespace

PanelBias::PanelBias(std::span<const float> bias, const Shape& shape)
    : stride_(round_up(shape.rows, kPanelRows)), values_(bias.empty() ? 0 : shape.experts * stride_) {
    for (int64_t e = 0; e < shape.experts && !bias.empty(); ++e) {
        std::copy_n(&bias[e * shape.rows], shape.rows, &values_[e * stride_]);
    }
}

int64_t ExpertLayer::scratch_per_token(int64_t slots_per_token) const {
    const ConstMatrix token(nullptr, DType::f32, 1, up.shape().cols);
    return inputs_of(*this, token, kLongestRun).bytes_per_token() +
           slots_per_token * (intermediate_stride(*this) + unrotated_stride(*this));
}

void ExpertLayer::run(Device& device, ConstMatrix x, const Assignment& assignment, const float* weight_of_row,
                      const float* base, Matrix y, Stopwatch& watch) const {
    ExpertsRegion(*this, device, x, assignment, weight_of_row, base, y).run(watch);
}

}  // namespace moeq::cpu
