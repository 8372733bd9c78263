#include "moe/waves.hpp"

#include <cstring>

#include "formats/elements.hpp"
#include "moe/plan.hpp"
#include "stream/loan.hpp"
#include "support/chunks.hpp"

namespace moeq {
namespace {

using stream::Loan;

/// With so few, each slot's output is kept, so that experts can run as they come.
constexpr int64_t kFewSlots = 32;

/// Takes the next wave.
std::vector<uint8_t> next_mask(Loan& loan, Loan::Order order, int64_t experts) {
    std::vector<uint8_t> mask(experts, 1);
    for (const int32_t expert : loan.next(order)) mask[expert] = 0;
    return mask;
}

class Waves {
  public:
    Waves(Context::State& context, const cpu::ExpertLayer& layer, const ConstMatrix& ids, Stopwatch& watch)
        : context_(context),
          layer_(layer),
          watch_(watch),
          ids_(ids),
          map_(layer.up.shape().experts),
          whole_(context.plans, ids, map_),
          loan_({layer.gate ? &layer.gate->bank() : nullptr, &layer.up.bank(), &layer.down.bank()},
                whole_.assignment().expert_begin, ids.rows, &context.cpu) {}

    void run(const float* base, const ConstMatrix& x, const ConstMatrix& weights, const Matrix& y) {
        const bool has_few = ids_.rows * ids_.cols <= kFewSlots;
        mask_ = next_mask(loan_, has_few ? Loan::Order::any : Loan::Order::ascending, map_.experts());
        if (loan_.is_over()) return add_wave(base, x, ids_, weights, y);
        has_few ? sum_at_the_end(base, x, weights, y) : sum_in_order(base, x, weights, y);
    }

  private:
    void add_wave(const float* base, const ConstMatrix& x, const ConstMatrix& ids, const ConstMatrix& weights,
                  const Matrix& y) {
        for_each_chunk(x.rows, chunk_tokens(x.rows, layer_.scratch_per_token(ids.cols)),
                       [&](int64_t first, int64_t count) {
                           Plan plan(context_.plans, ids.slice(first, count), map_, mask_);
                           layer_.run(context_.cpu, x.slice(first, count), plan.assignment(),
                                      plan.gather(weights.slice(first, count)),
                                      base != nullptr ? base + first * y.cols : nullptr, y.slice(first, count), watch_);
                       });
    }

    /// Sums are in the order of the experts, so each wave goes on where the last ended. Only the last writes y.
    void sum_in_order(const float* base, const ConstMatrix& x, const ConstMatrix& weights, const Matrix& y) {
        float* sums = nullptr;
        const ScratchPool::Lease lease(context_.waves,
                                       [&](Carver& carver) { sums = carver.take<float>(y.rows * y.cols); });
        for (; !loan_.is_over(); base = sums) {
            add_wave(base, x, ids_, weights, {sums, y.rows, y.cols});
            mask_ = next_mask(loan_, Loan::Order::ascending, map_.experts());
        }
        add_wave(base, x, ids_, weights, y);
    }

    /// Each slot runs as a token of its own.
    void sum_at_the_end(const float* base, const ConstMatrix& x, const ConstMatrix& weights, const Matrix& y) {
        const int64_t slots = ids_.rows * ids_.cols, x_bytes = x.cols * size_of(x.dtype);
        uint8_t* inputs = nullptr;
        float* outputs = nullptr;
        const ScratchPool::Lease lease(context_.waves, [&](Carver& carver) {
            inputs = carver.take<uint8_t>(slots * x_bytes);
            outputs = carver.take<float>(slots * y.cols);
        });
        float before[kFewSlots], after[kFewSlots];
        for (int64_t slot = 0; slot < slots; ++slot) {
            std::memcpy(inputs + slot * x_bytes, x.at(slot / ids_.cols), x_bytes);
            before[slot] = after[slot] = 1;
            (layer_.weight_before_expert ? before : after)[slot] =
                float_at(weights, slot / ids_.cols, slot % ids_.cols);
        }
        for (const float* so_far = nullptr;; so_far = outputs) {
            add_wave(so_far, {inputs, x.dtype, slots, x.cols}, {ids_.data, DType::i32, slots, 1}, {before, slots, 1},
                     {outputs, slots, y.cols});
            if (loan_.is_over()) break;
            mask_ = next_mask(loan_, Loan::Order::any, map_.experts());
        }
        for (int64_t token = 0; token < y.rows; ++token) sum_token(token, base, outputs, after, y);
        watch_.lap(&StageTimes::down);
    }

    /// With the instructions of cpu::DownStage, and in its order.
    void sum_token(int64_t token, const float* base, const float* outputs, const float* weights,
                   const Matrix& y) const {
        const cpu::CommonKernels& kernels = *context_.cpu.path.common;
        const cpu::Assignment& rows = whole_.assignment();
        const int32_t only_target = 0;
        for (int64_t col = 0; col < y.cols; col += cpu::kPanelRows) {
            const auto cols = static_cast<int>(std::min<int64_t>(cpu::kPanelRows, y.cols - col));
            cpu::TileRow sum = {}, output = {};
            if (base != nullptr) std::copy_n(base + token * y.cols + col, cols, sum.values);
            for (int32_t row = 0; row < rows.expert_begin.back(); ++row) {
                const int32_t slot = rows.slot(row);
                if (slot / ids_.cols != token) continue;
                std::copy_n(outputs + slot * y.cols + col, cols, output.values);
                kernels.combine({&output, 1, nullptr, weights + slot, &only_target, &sum});
            }
            kernels.store(sum, cols, y.dtype, y.at(token, col));
        }
    }

    Context::State& context_;
    const cpu::ExpertLayer& layer_;
    Stopwatch& watch_;
    ConstMatrix ids_;
    ExpertMap map_;
    Plan whole_;
    Loan loan_;
    std::vector<uint8_t> mask_;
};

}  // namespace

int64_t tokens_to_stream(int64_t tokens, int64_t hidden) {
    return chunk_tokens(tokens, hidden * int64_t{sizeof(float)}, 256 << 20, 1 << 14);
}

void run_in_waves(Context::State& context, const cpu::ExpertLayer& layer, const float* base, const ConstMatrix& x,
                  const ConstMatrix& ids, const ConstMatrix& weights, const Matrix& y, Stopwatch& watch) {
    for_each_chunk(x.rows, tokens_to_stream(x.rows, x.cols), [&](int64_t first, int64_t count) {
        Waves(context, layer, ids.slice(first, count), watch)
            .run(base != nullptr ? base + first * y.cols : nullptr, x.slice(first, count), weights.slice(first, count),
                 y.slice(first, count));
    });
}

void for_each_wave(Context::State& context, const Bank& bank, const ConstMatrix& ids,
                   const std::function<void(std::span<const uint8_t> mask)>& run) {
    const Plan whole(context.plans, ids, ExpertMap(bank.shape.experts));
    Loan loan({&bank}, whole.assignment().expert_begin, ids.rows, &context.cpu);
    while (!loan.is_over()) run(next_mask(loan, Loan::Order::any, bank.shape.experts));
}

}  // namespace moeq
