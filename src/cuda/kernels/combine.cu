// The weighted sum. A thread owns four outputs and adds their slots in order, so the bits never vary.

#include "cuda/kernels.hpp"
#include "cuda/kernels/outputs.hpp"

namespace moeq::cuda {
namespace {

MOEQ_KERNEL(kCombineThreads, 8) combine(MOEQ_JOB CombineJob job) {
    constexpr int kAtOnce = 4;  // loads in flight
    wait_for_earlier_kernels();
    const int blocks_per_row = ceil_div(static_cast<int>(job.y.cols), 4 * kCombineThreads);
    const int token = block_index() / blocks_per_row;
    const int col = (block_index() % blocks_per_row * kCombineThreads + thread_index()) * 4;
    const bool inside = col < job.y.cols;
    Quad sum = job.base.data != nullptr && inside ? read_quad(job.base, token, col) : Quad{};

    for (int first = 0; first < job.slots_per_row; first += kWarpLanes) {
        // Each lane looks up one slot for the warp.
        const int count = smaller(job.slots_per_row - first, kWarpLanes);
        const int slot = token * job.slots_per_row + first + lane_index();
        const int my_expert = lane_index() < count ? expert_of(job.slots, slot) : -1;
        const int my_row = my_expert >= 0 ? row_of(job.plan, slot, my_expert) : 0;
        const float my_weight = my_expert >= 0 ? weight_of(job.weights, slot) : 0;
        MOEQ_ROLLED
        for (int done = 0; done < count; done += kAtOnce) {
            Quad parts[kAtOnce];
            MOEQ_UNROLL
            for (int i = 0; i < kAtOnce; ++i) {
                const int row = shuffle(my_row, done + i);
                parts[i] = shuffle(my_expert, done + i) >= 0 && inside ? first_sums(job.sums, row, col) : Quad{};
            }
            MOEQ_UNROLL
            for (int i = 0; i < kAtOnce; ++i) {
                const int expert = shuffle(my_expert, done + i), row = shuffle(my_row, done + i);
                const float weight = shuffle(my_weight, done + i);
                if (expert < 0 || !inside) continue;
                const Quad outputs = to_outputs(parts[i], job.sums, expert, row, col, 1);
                MOEQ_UNROLL
                for (int c = 0; c < 4; ++c) sum[c] = fmaf(outputs[c], weight, sum[c]);
            }
        }
    }
    if (inside) write_quad(job.y, token, col, sum);
}

}  // namespace

KernelOf<CombineJob> combine_kernel() { return combine; }

}  // namespace moeq::cuda
