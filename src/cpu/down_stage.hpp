#pragma once

// The down products and their weighted sum, in either of ExpertsSchedule's ways. Both add a token's products in the
// order of the plan, with the same instructions.

#include <cstring>
#include <numeric>

#include "cpu/experts.hpp"
#include "cpu/schedule.hpp"

namespace moeq::cpu {

class DownStage {
  public:
    struct Job {
        const ExpertLayer& layer;
        const Device& device;
        const Assignment& assignment;
        const Runs& runs;
        const ExpertsSchedule& schedule;
        const float* weight_of_row;  ///< Null for weights of 1.
        const float* base;           ///< May be null.
        Matrix y;
        int64_t input_stride;
    };

    explicit DownStage(const Job& job)
        : job_(job), slots_per_token_(static_cast<int32_t>(job.assignment.slots / job.y.rows)) {}

    void carve(Carver& carver) {
        const bool stores = job_.schedule.products_first();
        inputs_ = carver.take<uint8_t>(job_.assignment.slots * job_.input_stride + kStackOvershoot);
        stored_ = carver.take<TileRow>(job_.schedule.stored_tiles());
        has_rows_ = carver.take<bool>(job_.y.rows);
        first_row_of_token_ = carver.take<int32_t>(stores ? job_.y.rows : 0);
        next_row_ = carver.take<int32_t>(stores ? job_.assignment.slots : 0);
        strips_ = carver.take<TileRow>(job_.device.threads * job_.schedule.strip_panels() * job_.y.rows);
    }

    /// The prepared input of a row of the plan.
    uint8_t* input_of(int64_t row) const { return inputs_ + row * job_.input_stride; }

    /// Must come before `has_rows` and the sums. In a wave of streamed experts, most tokens have none.
    void find_tokens_with_rows() const {
        std::fill_n(has_rows_, job_.y.rows, false);
        for (int32_t row = 0; row < job_.assignment.expert_begin.back(); ++row) has_rows_[token_of(row)] = true;
    }
    bool has_rows(int64_t token) const { return has_rows_[token]; }

    /// Must come before `sum_token`.
    void link_each_tokens_rows() const {
        std::fill_n(first_row_of_token_, job_.y.rows, kNoRow);
        for (int32_t row = job_.assignment.expert_begin.back() - 1; row >= 0; --row)
            next_row_[row] = std::exchange(first_row_of_token_[token_of(row)], row);
    }

    void store_product(Task task, Task next) const {
        const Place place = job_.schedule.down_place(task);
        const Run& run = job_.runs[place.run];
        TileRow product[kLongestRun];
        multiply(place, job_.schedule.down_place(next), product);
        const float* bias = job_.layer.down_bias.at(run.expert, place.panel);
        TileRow* to = stored_ + job_.schedule.stored_at(task.partition, run.first_row, place.panel);
        for (int i = 0; i < run.count; ++i, to += job_.schedule.stored_stride()) {
            for (int col = 0; bias != nullptr && col < kPanelRows; ++col) product[i].values[col] += bias[col];
            *to = product[i];
        }
    }

    void sum_token(Task task) const {
        if (is_already_summed(task.row)) return;
        constexpr int64_t kMost = ExpertsSchedule::kSummedPanels;
        const Interval panels = job_.schedule.panels_to_sum(task);
        TileRow sums[kMost];
        float weights[kMost];
        int32_t in_order[kMost];
        std::iota(in_order, in_order + kMost, 0);
        for (int64_t i = 0; i < panels.size(); ++i) start_sum(sums[i], task.row, panels.first + i);
        const TileRow* of_row_0 = stored_ + job_.schedule.stored_at(task.partition, 0, panels.first);
        for (int32_t row = first_row_of_token_[task.row]; row != kNoRow; row = next_row_[row]) {
            std::fill_n(weights, kMost, job_.weight_of_row != nullptr ? job_.weight_of_row[row] : 1);
            job_.device.path.common->combine({.tile = of_row_0 + row * job_.schedule.stored_stride(),
                                              .count = static_cast<int>(panels.size()),
                                              .bias = nullptr,
                                              .weights = weights,
                                              .targets = in_order,
                                              .sums = sums});
        }
        for (int64_t i = 0; i < panels.size(); ++i) store_sum(sums[i], task.row, panels.first + i);
    }

    void sum_strip(Task task, Task next_task, int worker) const {
        const Interval strip = job_.schedule.panels_to_sum(task);
        const int64_t tokens = job_.y.rows, next_strip = job_.schedule.panels_to_sum(next_task).first;
        TileRow* const sums = strips_ + worker * job_.schedule.strip_panels() * tokens;  // [panel][token]
        const auto for_each_sum = [&](auto visit) {
            for (int64_t token = 0; token < tokens; ++token) {
                if (is_already_summed(token)) continue;
                for (int64_t i = 0; i < strip.size(); ++i)
                    (this->*visit)(sums[i * tokens + token], token, strip.first + i);
            }
        };
        for_each_sum(&DownStage::start_sum);
        for (int64_t index = 0; index < job_.runs.size(); ++index) {
            const Run& run = job_.runs[index];
            int32_t targets[kLongestRun];
            for (int i = 0; i < run.count; ++i) targets[i] = token_of(run.first_row + i);
            const Place after_run = index + 1 < job_.runs.size() ? Place{index + 1, strip.first} : Place{0, next_strip};
            for (int64_t panel = strip.first; panel < strip.end; ++panel) {
                TileRow product[kLongestRun];
                multiply({index, panel}, panel + 1 < strip.end ? Place{index, panel + 1} : after_run, product);
                job_.device.path.common->combine({
                    .tile = product,
                    .count = run.count,
                    .bias = job_.layer.down_bias.at(run.expert, panel),
                    .weights = job_.weight_of_row != nullptr ? job_.weight_of_row + run.first_row : nullptr,
                    .targets = targets,
                    .sums = sums + (panel - strip.first) * tokens,
                });
            }
        }
        for_each_sum(&DownStage::store_sum);
    }

  private:
    static constexpr int32_t kNoRow = -1;

    int32_t token_of(int32_t row) const { return job_.assignment.slot(row) / slots_per_token_; }
    /// It has nothing to add, and its base is where its sum goes.
    bool is_already_summed(int64_t token) const {
        return !has_rows(token) && job_.base != nullptr && job_.y.dtype == DType::f32 &&
               job_.y.at(token) == static_cast<const void*>(job_.base + token * job_.y.cols);
    }
    int cols_of(int64_t panel) const {
        return static_cast<int>(std::min<int64_t>(kPanelRows, job_.y.cols - panel * kPanelRows));
    }

    void multiply(Place place, Place next, TileRow* out) const {
        const Projection& down = job_.layer.down;
        const Run& run = job_.runs[place.run];
        const void* tokens[kLongestRun];
        for (int i = 0; i < run.count; ++i) tokens[i] = input_of(run.first_row + i);
        down.multiply(run.expert, down.bank().panel(run.expert, place.panel),
                      down.bank().panel(job_.runs[next.run].expert, next.panel), tokens, run.count, out);
    }

    void start_sum(TileRow& sum, int64_t token, int64_t panel) const {
        sum = {};
        if (job_.base != nullptr)
            std::copy_n(job_.base + token * job_.y.cols + panel * kPanelRows, cols_of(panel), sum.values);
    }
    void store_sum(const TileRow& sum, int64_t token, int64_t panel) const {
        job_.device.path.common->store(sum, cols_of(panel), job_.y.dtype, job_.y.at(token, panel * kPanelRows));
    }

    Job job_;
    int32_t slots_per_token_;
    uint8_t* inputs_ = nullptr;
    TileRow* stored_ = nullptr;
    bool* has_rows_ = nullptr;  // [token]
    int32_t* first_row_of_token_ = nullptr;
    int32_t* next_row_ = nullptr;  // of the same token
    TileRow* strips_ = nullptr;    // one for each worker
};

}  // namespace moeq::cpu
