#pragma once

// Many tokens: a block stays for the whole launch and takes pieces of work in turn. Each warp has two panels of the
// piece, and all its tokens. The host picks the warps, the longest run and the stages.

#include "cuda/kernels/epilogues.hpp"
#include "cuda/kernels/rings.hpp"

namespace moeq::cuda {

template <class Product>
MOEQ_KERNEL(Product::kMostWarps* kWarpLanes, 1)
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
    constexpr int kRoomBytes = gemm_room_bytes(Product::kHeld);
    uint8_t* room = tokens.end() + warp * kRoomBytes;
    Weights weights(job, tokens.end() + block_warps() * kRoomBytes, warp);

    for (int index = block_index(); index < control.work_count; index += grid_blocks()) {
        const Work work(job, index);
        const Panel panels[] = {work.panel(job, warp, 0), work.panel(job, warp, 1)};
        WarpSums<Product::kLongest> sums = {};
        Product product;
        MOEQ_ROLLED
        for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
            if (chunk % Weights::kChunks == 0) weights.wait();
            tokens.wait();
            const ChunkOperands in{panels,         landed(weights.tiles()), chunk,          chunk == work.first_chunk,
                                   tokens.codes(), tokens.scales(),         work.run.count, room};
            product.add(sums, in, [&] {
                if ((chunk + 1) % Weights::kChunks == 0) weights.release();
            });
            tokens.release();
        }
        // Found again, since registers are short in the loop.
        const Work done(job, uniform(index));
        if constexpr (gemm_activates(Product::kHeld)) {
            if (job.activated.codes != nullptr) {
                Activated<Product::kHeld, Product::kLongest>(job, done, warp).write(sums, room);
                continue;
            }
        }
        write_sums<Product::kLongest>(job, done, warp, sums);
    }
}

}  // namespace moeq::cuda
