#pragma once

// Many tokens: a block stays for the whole launch and takes pieces of work in turn. Each warp has one panel of the
// piece, and all its tokens. The host picks the warps, the longest run and the stages.

#include "cuda/kernels/products.hpp"
#include "cuda/kernels/rings.hpp"

namespace moeq::cuda {

template <int Longest>
MOEQ_DEVICE void write_sums(const GemmJob& job, const Work& work, int panel, const WarpSums<Longest>& sums) {
    if (panel * kPanelRows >= job.banks[0].rows) return;
    const int64_t stride = job.out[0].stride;
    const int first_token = lane_index() % 4 * 2;
    float* to = work.sums(job, panel * kPanelRows + lane_index() / 4 * 2) + first_token * stride;
    MOEQ_UNROLL
    for (int group = 0; group < Longest / kGroupRows; ++group, to += kGroupRows * stride) {
        const int left = work.run.count - group * kGroupRows;
        if (left <= 0) break;
        MOEQ_UNROLL
        for (int i = 0; i < 2; ++i) {
            if (first_token + i < left)
                at<Pack<float, 2>>(to + i * stride) = {sums[4 * group + i], sums[4 * group + i + 2]};
        }
    }
}

template <class Product>
MOEQ_KERNEL(Product::kLongest == kShortRun ? 256 : kMostGemmWarps * kWarpLanes, Product::kLongest == kShortRun ? 2 : 1)
gemm(MOEQ_JOB GemmJob job) {
    using Weights = WeightRing<typename Product::Format>;
    const int warp = uniform(warp_index());
    Control& control = Control::get();
    if (lane_index() < job.weight_stages) init_barrier(&control.weights_landed[warp][lane_index()]);
    if (thread_index() < job.token_stages) {
        init_barrier(&control.tokens_landed[thread_index()]);
        control.warps_done[thread_index()] = 0;
    }
    wait_for_earlier_kernels();
    TokenRing<Product::kHeld> tokens(job);
    if (warp == 0) {
        if (lane_index() == 0) control.work_count = Work::count(job);
        tokens.start();
    }
    sync_block();
    Weights weights(job, tokens.end(), warp);

    for (int index = block_index(); index < control.work_count; index += grid_blocks()) {
        const Work work(job, index);
        const Panel panel = work.panel(job, work.row_block * block_warps() + warp);
        WarpSums<Product::kLongest> sums = {};
        for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
            if (chunk % Weights::kChunks == 0) weights.wait();
            tokens.wait();
            Product::add(sums, {panel, landed(weights.tile()), chunk, tokens.codes(), tokens.scales(), work.run.count});
            tokens.release();
            if ((chunk + 1) % Weights::kChunks == 0) weights.release();
        }
        // Found again, since registers are short in the loop.
        const Work done(job, uniform(index));
        write_sums<Product::kLongest>(job, done, done.row_block * block_warps() + warp, sums);
    }
}

}  // namespace moeq::cuda
