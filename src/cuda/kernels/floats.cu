// Weights as exact floats: dequantization, and the product in f32. Only the decoding knows the format, so each is one
// kernel for all formats.

#include "cuda/kernels.hpp"
#include "cuda/kernels/matrices.hpp"
#include "cuda/kernels/work.hpp"
#include "formats/list.hpp"

namespace moeq::cuda {
namespace {

/// 32 rows of a chunk. The extra quad puts neighbouring rows in different banks.
using FloatTile = Quad[kFloatTile][kChunkCols / 4 + 1];

template <class F>
MOEQ_DEVICE_CALL void decode_step(const Panel& panel, int chunk, int odd, Quad* out) {
    const Step<F, Memory::global> step(panel, panel.tile_of<F>(chunk), chunk, odd);
    MOEQ_UNROLL
    for (int quad = 0; quad < 8; ++quad) out[quad] = step.exact_weights(quad);
}

/// Each thread decodes one step of the rows from `first_panel` on.
template <class... F>
MOEQ_DEVICE void decode_tile(format::List<F...> /*list*/, int format, const BankView& bank, int place, int first_panel,
                             int chunk, FloatTile& tile) {
    const int row = warp_index() / 2 * kPanelRows + lane_index() / 4 * 2 + warp_index() % 2, t = lane_index() % 4;
    const Panel panel(bank, bank.side, place, smaller(first_panel + row / kPanelRows, (bank.rows - 1) / kPanelRows));
    int index = 0;
    ((index++ == format ? decode_step<typename format::KernelsOf<F>::Type>(panel, chunk, row % 2, &tile[row][8 * t])
                        : void()),
     ...);
}

MOEQ_KERNEL(kFloatThreads, 1) dequantize(MOEQ_JOB DequantizeJob job) {
    wait_for_earlier_kernels();
    auto& weights = at<FloatTile>(shared_memory());
    const int chunks = ceil_div(job.bank.cols, kChunkCols);
    const int chunk = block_index() % chunks, first_row = block_index() / chunks * kFloatTile;
    decode_tile(format::All{}, job.kernel_format, job.bank, 0, first_row / kPanelRows, chunk, weights);
    sync_block();
    for (int row = warp_index(); row < smaller(kFloatTile, job.bank.rows - first_row); row += block_warps()) {
        Quad quad = weights[row][lane_index()];
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) quad[i] *= job.expert_scale != nullptr ? *job.expert_scale : 1;
        write_quad(job.out, first_row + row, chunk * kChunkCols + 4 * lane_index(), quad);
    }
}

/// Adds a chunk for this lane's row and this warp's tokens: every fourth, from its own number on.
template <int Tokens>
MOEQ_DEVICE void add_chunk(float* sums, const FloatTile& weights, const FloatTile& tokens) {
    float parts[Tokens] = {};
    for (int quad = 0; quad < kChunkCols / 4; ++quad) {
        const Quad w = weights[lane_index()][quad];
        MOEQ_UNROLL
        for (int i = 0; i < Tokens; ++i) {
            const Quad x = tokens[4 * i + warp_index()][quad];
            parts[i] = fmaf(w[3], x[3], fmaf(w[2], x[2], fmaf(w[1], x[1], fmaf(w[0], x[0], parts[i]))));
        }
    }
    MOEQ_UNROLL
    for (int i = 0; i < Tokens; ++i) sums[i] += parts[i];
}

MOEQ_KERNEL(kFloatThreads, 4) f32_gemm(MOEQ_JOB GemmJob job) {
    constexpr int kTokens = kFloatTile / 4;
    wait_for_earlier_kernels();
    auto& weights = at<FloatTile>(shared_memory());
    auto& tokens = at<FloatTile>(shared_memory() + sizeof(FloatTile));
    for (int index = block_index(); index < Work::count(job); index += grid_blocks()) {
        const Work work(job, index);
        const int first_row = work.row_block * kFloatTile;
        float sums[kTokens] = {};
        for (int chunk = work.first_chunk; chunk < work.end_chunk; ++chunk) {
            const auto* from =
                &at<Quad>(job.tokens.codes) + (chunk * job.tokens.rows + work.run.first_row) * kWarpLanes;
            for (int token = warp_index(); token < work.run.count; token += 4) {
                tokens[token][lane_index()] = from[token * kWarpLanes + lane_index()];
            }
            decode_tile(format::All{}, job.kernel_format, job.banks[0], work.run.place, first_row / kPanelRows, chunk,
                        weights);
            sync_block();
            if (work.run.count > 4) {
                add_chunk<kTokens>(sums, weights, tokens);
            } else if (warp_index() < work.run.count) {
                add_chunk<1>(sums, weights, tokens);
            }
            sync_block();
        }
        MOEQ_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            const int token = 4 * i + warp_index(), row = first_row + lane_index();
            if (token < work.run.count && row < job.banks[0].rows)
                work.sums(job, 0, row)[token * job.out[0].stride] = sums[i];
        }
    }
}

}  // namespace

KernelOf<DequantizeJob> dequantize_kernel() { return dequantize; }
KernelOf<GemmJob> f32_gemm_kernel() { return f32_gemm; }

}  // namespace moeq::cuda
