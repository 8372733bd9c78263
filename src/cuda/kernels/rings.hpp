#pragma once

// Asynchronous staging for the GEMM. Each ring runs ahead through all the work of its block, so the next piece arrives
// while the last is written out. No warp ever waits for another, only for copies: warps drift apart, and the decoding
// of some overlaps the matrix instructions of others.

#include "cuda/kernels/work.hpp"

namespace moeq::cuda {

/// The next chunk to copy.
struct TokenCursor {
    int work;
    int chunk;
    int end_chunk;
    int first_row;
    int rows;
};

/// The start of shared memory. The tokens' stages follow, then their scales, each warp's room, and each warp's
/// stages of weights.
struct Control {
    Barrier weights_landed[kMostGemmWarps][kMostWeightStages];
    Barrier tokens_landed[kMostTokenStages];
    uint32_t warps_done[kMostTokenStages];
    TokenCursor cursor;
    int work_count;

    MOEQ_DEVICE static Control& get() { return at<Control>(shared_memory()); }
};
static_assert(sizeof(Control) <= kGemmControlBytes);

struct RingPosition {
    int stage = 0;
    int parity = 0;

    MOEQ_DEVICE void advance(int stages) {
        if (++stage != stages) return;
        stage = 0;
        parity ^= 1;
    }
};

/// The block's tokens, a chunk to a stage. The last warp to finish with a stage refills it.
template <Held H>
class TokenRing {
  public:
    static constexpr int kCodeBytes = token_shape(H).code_bytes, kScaleBytes = token_shape(H).scale_bytes;

    MOEQ_DEVICE explicit TokenRing(const GemmJob& job) : job_(job) {}

    /// By one warp, before a `sync_block`.
    MOEQ_DEVICE void start() const {
        if (lane_index() == 0) Control::get().cursor = {block_index() - grid_blocks(), 0, 0, 0, 0};
        for (int stage = 0; stage < job_.token_stages; ++stage) {
            sync_warp();
            fill(stage);
        }
    }
    MOEQ_DEVICE void wait() const { wait_for_copies(&Control::get().tokens_landed[now_.stage], now_.parity); }
    MOEQ_DEVICE const uint8_t* codes() const { return codes(now_.stage); }
    MOEQ_DEVICE const uint8_t* scales() const { return scales(now_.stage); }
    MOEQ_DEVICE uint8_t* end() const { return scales(job_.token_stages); }

    MOEQ_DEVICE void release() {
        sync_warp();
        if (ballot(lane_index() == 0 && arrives_last(&Control::get().warps_done[now_.stage], block_warps())) != 0) {
            sync_warp();
            fill(now_.stage);
        }
        now_.advance(job_.token_stages);
    }

  private:
    MOEQ_DEVICE uint8_t* codes(int stage) const {
        return shared_memory() + kGemmControlBytes + stage * job_.plan.longest_run * kCodeBytes;
    }
    MOEQ_DEVICE uint8_t* scales(int stage) const {
        return codes(job_.token_stages) + stage * job_.plan.longest_run * kScaleBytes;
    }

    /// Refills happen in order, since a warp ends one before it can finish with the next stage.
    MOEQ_DEVICE void fill(int stage) const {
        Control& control = Control::get();
        TokenCursor next = control.cursor;
        if (next.chunk == next.end_chunk) {
            if (next.work + grid_blocks() >= control.work_count) return;
            const Work work(job_, next.work + grid_blocks());
            next = {next.work + grid_blocks(), work.first_chunk, work.end_chunk, work.run.first_row,
                    round_up(work.run.count, kGroupRows)};
        }
        const int64_t row = next.chunk++ * job_.tokens.rows + next.first_row;
        Barrier* landed = &control.tokens_landed[stage];
        copy_to_shared(codes(stage), job_.tokens.codes + row * kCodeBytes, next.rows * kCodeBytes, landed);
        if constexpr (kScaleBytes != 0) {
            copy_to_shared(scales(stage), job_.tokens.scales + row * kScaleBytes, next.rows * kScaleBytes, landed);
        }
        commit_copies(landed, next.rows * (kCodeBytes + kScaleBytes));
        sync_warp();
        if (lane_index() == 0) control.cursor = next;
    }

    const GemmJob& job_;
    RingPosition now_;
};

/// One warp's panels, a tile of each to a stage.
template <class F>
class WeightRing {
  public:
    static constexpr int kTileBytes = kTile<F>.bytes, kBytes = kPanelsPerWarp * kTileBytes, kChunks = kTile<F>.chunks;

    MOEQ_DEVICE WeightRing(const GemmJob& job, uint8_t* memory, int warp)
        : job_(job), memory_(memory + warp * job.weight_stages * kBytes), warp_(warp) {
        for (int stage = 0; stage < job.weight_stages; ++stage) fill(stage);
    }
    MOEQ_DEVICE void wait() const { wait_for_copies(&Control::get().weights_landed[warp_][now_.stage], now_.parity); }
    MOEQ_DEVICE const uint8_t* tiles() const { return memory_ + now_.stage * kBytes; }

    MOEQ_DEVICE void release() {
        sync_warp();
        fill(now_.stage);
        now_.advance(job_.weight_stages);
    }

  private:
    MOEQ_DEVICE void fill(int stage) {
        if (tiles_left_ == 0) {
            if (work_ + grid_blocks() >= Control::get().work_count) return;
            work_ += grid_blocks();
            const Work work(job_, work_);
            MOEQ_UNROLL
            for (int i = 0; i < kPanelsPerWarp; ++i) next_[i] = work.panel(job_, warp_, i).tile_of<F>(work.first_chunk);
            tiles_left_ = (work.end_chunk - work.first_chunk) / kChunks;
        }
        Barrier* landed = &Control::get().weights_landed[warp_][stage];
        MOEQ_UNROLL
        for (int i = 0; i < kPanelsPerWarp; ++i) {
            copy_to_shared(memory_ + stage * kBytes + i * kTileBytes, next_[i], kTileBytes, landed);
            next_[i] += kTileBytes;
        }
        commit_copies(landed, kBytes);
        --tiles_left_;
    }

    const GemmJob& job_;
    uint8_t* memory_;
    int warp_;
    int work_ = block_index() - grid_blocks();
    int tiles_left_ = 0;
    const uint8_t* next_[kPanelsPerWarp] = {};
    RingPosition now_;
};

}  // namespace moeq::cuda
