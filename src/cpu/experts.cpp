// The expert layer in one parallel region:
//
//   prepare   a task for each token: quantize it, once for all its experts
//   gate/up   a task for each run and panel: both products, the activation, and one prepared step of the down input
//   round     only for a precision that the CPU cannot multiply in, a task for each row of the down input
//   down      a task for each strip of output columns: every expert's product, added in the order of the plan
//
// A strip has one owner and one order of addition, so the result does not depend on the threads. When strips are too
// few for the threads, the down products are computed first, a task for each run and panel, and strips only add.

#include "cpu/experts.hpp"

#include <cstring>

#include "cpu/phase.hpp"

namespace moeq::cpu {
namespace {

PreparedTokens inputs_of(const ExpertLayer& layer, const ConstMatrix& x, int64_t slots_per_token) {
    PreparedTokens inputs(x, slots_per_token);
    inputs.want(layer.up);
    if (layer.gate) inputs.want(*layer.gate);
    return inputs;
}

int64_t intermediate_stride(const ExpertLayer& layer) {
    return prepared_stride(layer.down.arithmetic(), layer.down.shape().cols);
}

class ExpertsRegion {
  public:
    ExpertsRegion(const ExpertLayer& layer, Device& device, ConstMatrix x, const Assignment& assignment,
                  const float* weight_of_row, const float* base, Matrix y)
        : layer_(layer),
          device_(device),
          assignment_(assignment),
          weight_of_row_(weight_of_row),
          base_(base),
          y_(y),
          slots_per_token_(static_cast<int32_t>(assignment.slots / x.rows)),
          inputs_(inputs_of(layer, x, slots_per_token_)),
          intermediate_stride_(intermediate_stride(layer)),
          runs_(assignment, std::max(inputs_.bytes_per_token(), intermediate_stride_)),
          up_panels_(layer.up.bank().panels()),
          down_panels_(layer.down.bank().panels()),
          products_first_(down_panels_ < kStripsPerThread * device.threads && device.threads > 1 &&
                          assignment.slots <= kMostSlotsForProductsFirst),
          strip_panels_(choose_strip_panels()) {}

    void run(Stopwatch& watch) {
        const ScratchPool::Lease lease(device_.scratch, [&](Carver& carver) { carve(carver); });
        runs_.cut();
        const int workers = device_.workers_for(runs_.size() * std::max(up_panels_, down_panels_));
        prepare_.start(y_.rows, workers);
        gate_up_.start(runs_.size() * up_panels_, workers);
        const Precision rounding = layer_.down.rounding();
        round_.start(rounding != Precision::f32 ? assignment_.expert_begin.back() : 0, workers);
        products_.start(products_first_ ? runs_.size() * down_panels_ : 0, workers);
        strips_.start(ceil_div(down_panels_, strip_panels_), workers);
        watch.lap(&StageTimes::plan);

        device_.run(workers, [&](int worker) {
            prepare_.work(worker, [&](int64_t token, int64_t) { inputs_.prepare(device_.path, token); });
            gate_up_.work(worker, [&](int64_t task, int64_t next) {
                gate_up(place_of(task, up_panels_), place_of(next, up_panels_));
            });
            round_.work(worker, [&](int64_t row, int64_t) {
                auto* values = reinterpret_cast<float*>(intermediate_ + row * intermediate_stride_);
                round_activations(rounding, values, layer_.down.shape().cols);
            });
            products_.work(worker, [&](int64_t task, int64_t next) {
                const Place place = place_of(task, down_panels_);
                multiply_down(place, place_of(next, down_panels_), stored_product(runs_[place.run], place.panel));
            });
            strips_.work(worker, [&](int64_t strip, int64_t next) { sum_strip(strip, next, worker); });
        });
        watch.lap(&StageTimes::quantize, prepare_.finished_at());
        watch.lap(&StageTimes::gate_up, std::max(prepare_.finished_at(), gate_up_.finished_at()));
        watch.lap(&StageTimes::down);
    }

  private:
    static constexpr int64_t kStripsPerThread = 4;
    static constexpr int64_t kMostSlotsForProductsFirst = 256;

    /// Every strip reads the whole down input. While that fits in cache, narrow strips balance best; after that they
    /// are as wide as the cache can hold their sums.
    int64_t choose_strip_panels() const {
        constexpr int64_t kCacheBytes = 512 << 10;
        if (assignment_.slots * intermediate_stride_ <= kCacheBytes / 2) return 1;
        const int64_t cached = kCacheBytes / (y_.rows * static_cast<int64_t>(sizeof(TileRow)));
        return std::max<int64_t>(1, std::min(cached, down_panels_ / (kStripsPerThread * device_.threads)));
    }

    void carve(Carver& carver) {
        inputs_.carve(carver);
        runs_.carve(carver);
        for (Phase* phase : {&prepare_, &gate_up_, &round_, &products_, &strips_})
            phase->carve(carver, device_.threads);
        intermediate_ = carver.take<uint8_t>(assignment_.slots * intermediate_stride_);
        stored_products_ = carver.take<TileRow>(products_first_ ? down_panels_ * assignment_.slots : 0);
        sums_ = carver.take<TileRow>(device_.threads * strip_panels_ * y_.rows);
    }

    /// A run and a panel of its expert.
    struct Place {
        int64_t run;
        int64_t panel;
    };

    /// Tasks count through each run's panels. In 32 bits, since a 64-bit division takes a visible share of a task.
    static Place place_of(int64_t task, int64_t panels) {
        const uint32_t run = static_cast<uint32_t>(task) / static_cast<uint32_t>(panels);
        return {run, task - run * panels};
    }

    Panel panel_of(const Projection& projection, Place place) const {
        return projection.bank().panel(runs_[place.run].expert, place.panel);
    }

    void gate_up(Place place, Place next_place) const {
        const Run& run = runs_[place.run];
        const int64_t panel = place.panel;
        const auto multiply = [&](const Projection& projection, const Panel& next, TileRow* out) {
            const void* tokens[kLongestRun];
            inputs_.gather(projection.arithmetic(), assignment_, run, tokens);
            projection.multiply(run.expert, panel_of(projection, place), next, tokens, run.count, out);
        };
        TileRow gate[kLongestRun];
        TileRow up[kLongestRun];
        if (layer_.gate) multiply(*layer_.gate, panel_of(layer_.up, place), gate);
        multiply(layer_.up, panel_of(layer_.gate ? *layer_.gate : layer_.up, next_place), up);

        const Arithmetic arithmetic = layer_.down.arithmetic();
        device_.path.arithmetics[arithmetic]->activate({
            .activation = &layer_.activation,
            .gate = layer_.gate ? gate : nullptr,
            .gate_bias = layer_.gate_bias.at(run.expert, panel),
            .up_bias = layer_.up_bias.at(run.expert, panel),
            .input_weights = layer_.weight_before_expert ? weight_of_row_ + run.first_row : nullptr,
            .up = up,
            .count = run.count,
            .out = intermediate_ + run.first_row * intermediate_stride_ + panel * kStepBytes[arithmetic],
            .out_stride = static_cast<size_t>(intermediate_stride_),
        });
    }

    void multiply_down(Place place, Place next_place, TileRow* out) const {
        const Run& run = runs_[place.run];
        const void* tokens[kLongestRun];
        for (int i = 0; i < run.count; ++i) tokens[i] = intermediate_ + (run.first_row + i) * intermediate_stride_;
        layer_.down.multiply(run.expert, panel_of(layer_.down, place), panel_of(layer_.down, next_place), tokens,
                             run.count, out);
    }

    TileRow* stored_product(const Run& run, int64_t panel) const {
        return stored_products_ + panel * assignment_.slots + run.first_row;
    }

    void sum_strip(int64_t strip, int64_t next_strip, int worker) const {
        const int64_t first = strip * strip_panels_;
        const int64_t end = std::min(down_panels_, first + strip_panels_);
        TileRow* const sums = sums_ + worker * strip_panels_ * y_.rows;  // [panel][token]
        std::memset(sums, 0, (end - first) * y_.rows * sizeof(TileRow));
        const auto for_each_sum = [&](auto visit) {
            for (int64_t token = 0; token < y_.rows; ++token) {
                for (int64_t panel = first; panel < end; ++panel) {
                    const int64_t col = panel * kPanelRows;
                    visit(sums[(panel - first) * y_.rows + token], token, col,
                          static_cast<int>(std::min<int64_t>(kPanelRows, y_.cols - col)));
                }
            }
        };
        if (base_ != nullptr) {
            for_each_sum([&](TileRow& sum, int64_t token, int64_t col, int cols) {
                std::copy_n(base_ + token * y_.cols + col, cols, sum.values);
            });
        }

        for (int64_t index = 0; index < runs_.size(); ++index) {
            const Run& run = runs_[index];
            int32_t tokens[kLongestRun];
            for (int i = 0; i < run.count; ++i) tokens[i] = assignment_.slot(run.first_row + i) / slots_per_token_;
            const Place after_run =
                index + 1 < runs_.size() ? Place{index + 1, first} : Place{0, next_strip * strip_panels_};
            for (int64_t panel = first; panel < end; ++panel) {
                TileRow product[kLongestRun];
                const Place next = panel + 1 < end ? Place{index, panel + 1} : after_run;
                if (!products_first_) multiply_down({index, panel}, next, product);
                device_.path.common->combine({
                    .tile = products_first_ ? stored_product(run, panel) : product,
                    .count = run.count,
                    .bias = layer_.down_bias.at(run.expert, panel),
                    .weights = layer_.weight_before_expert ? nullptr : weight_of_row_ + run.first_row,
                    .targets = tokens,
                    .sums = sums + (panel - first) * y_.rows,
                });
            }
        }
        for_each_sum([&](const TileRow& sum, int64_t token, int64_t col, int cols) {
            device_.path.common->store(sum, cols, y_.dtype, y_.at(token, col));
        });
    }

    const ExpertLayer& layer_;
    Device& device_;
    const Assignment& assignment_;
    const float* weight_of_row_;
    const float* base_;
    Matrix y_;
    int32_t slots_per_token_;
    PreparedTokens inputs_;
    int64_t intermediate_stride_;
    Runs runs_;
    int64_t up_panels_;
    int64_t down_panels_;
    bool products_first_;
    int64_t strip_panels_;

    Phase prepare_, gate_up_, round_, products_, strips_;
    uint8_t* intermediate_ = nullptr;     // the prepared down input of each row
    TileRow* stored_products_ = nullptr;  // [panel][row]
    TileRow* sums_ = nullptr;             // a strip for each worker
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
    return inputs_of(*this, token, slots_per_token).bytes_per_token() + slots_per_token * intermediate_stride(*this);
}

void ExpertLayer::run(Device& device, ConstMatrix x, const Assignment& assignment, const float* weight_of_row,
                      const float* base, Matrix y, Stopwatch& watch) const {
    ExpertsRegion(*this, device, x, assignment, weight_of_row, base, y).run(watch);
}

}  // namespace moeq::cpu
