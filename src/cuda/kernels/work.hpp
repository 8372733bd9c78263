#pragma once

#include "cuda/kernels/step.hpp"

namespace moeq::cuda {

/// One piece of a GemmJob: a run of tokens, a block of rows, and a split of the columns.
struct Work {
    Run run;
    int row_block;
    int split;
    int first_chunk;
    int end_chunk;

    MOEQ_DEVICE static unsigned per_run(const GemmJob& job) { return job.row_blocks * job.out[0].splits; }
    MOEQ_DEVICE static int count(const GemmJob& job) {
        return per_run(job) *
               (job.plan.runs != nullptr ? *job.plan.run_count : ceil_div(job.dense_rows, job.plan.longest_run));
    }

    /// Pieces that run at the same time share their tokens.
    MOEQ_DEVICE Work(const GemmJob& job, unsigned index) {
        const int run_index = index / per_run(job);
        const int first_row = run_index * job.plan.longest_run;
        run = job.plan.runs != nullptr
                  ? job.plan.runs[run_index]
                  : Run{0, 0, first_row, smaller(job.plan.longest_run, job.dense_rows - first_row)};
        const unsigned in_run = index % per_run(job);
        split = in_run / static_cast<unsigned>(job.row_blocks);
        row_block = in_run - split * job.row_blocks;
        first_chunk = split * job.chunks_per_split;
        end_chunk = smaller(first_chunk + job.chunks_per_split, job.chunks);
    }

    /// A warp has the same panel of up and of gate, or two neighbours of one matrix.
    MOEQ_DEVICE int panel_index(const GemmJob& job, int warp, int which) const {
        const int pair = row_block * block_warps() + warp;
        return job.gated ? pair : kPanelsPerWarp * pair + which;
    }
    /// The last panel stands in for those past it.
    MOEQ_DEVICE Panel panel(const GemmJob& job, int warp, int which) const {
        return {job.banks[which], job.banks[0].side, run.place,
                smaller(panel_index(job, warp, which), (job.banks[0].rows - 1) / kPanelRows)};
    }
    /// The sum of the run's first token with this row of a matrix.
    MOEQ_DEVICE float* sums(const GemmJob& job, int bank, int row) const {
        const Sums& out = job.out[bank];
        return out.values + split * out.split_stride + run.first_row * out.stride + row;
    }
};

}  // namespace moeq::cuda
