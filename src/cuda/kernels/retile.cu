// From the CPU's panels of 32 rows to tiles. A table says where each byte comes from, so this knows no format.

#include "cuda/kernels.hpp"
#include "cuda/kernels/warp.hpp"

namespace moeq::cuda {
namespace {

/// A block for each panel of each expert.
MOEQ_KERNEL(256, 1) retile(MOEQ_JOB RetileJob job) {
    wait_for_earlier_kernels();
    const int64_t expert = block_index() / job.panels, panel = block_index() % job.panels;
    const uint8_t* from = job.from + expert * job.from_expert_bytes + panel / 2 * job.from_panel_bytes;
    uint8_t* to = job.to + expert * job.to_expert_bytes + panel * job.tiles_per_panel * job.tile_bytes;
    const int words = job.tile_bytes / 4;
    for (int word = thread_index(); word < job.tiles_per_panel * words; word += block_threads()) {
        const auto sources = at<Pack<uint32_t, 4>>(job.sources + panel % 2 * job.tile_bytes + word % words * 4);
        uint32_t bytes = 0;
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) {
            const int64_t source = int64_t{word / words} * 2 * job.tile_bytes + sources[i];
            if (source < job.from_panel_bytes) bytes |= uint32_t{from[source]} << (8 * i);
        }
        at<uint32_t>(to + int64_t{word} * 4) = bytes;
    }
    const uint8_t* side = job.from + expert * job.from_expert_bytes + ceil_div(job.panels, 2) * job.from_panel_bytes;
    uint8_t* side_to = to + (job.panels - panel) * job.tiles_per_panel * job.tile_bytes;
    for (int64_t byte = 16 * (panel * block_threads() + thread_index()); byte < job.side_bytes;
         byte += int64_t{16} * job.panels * block_threads()) {
        at<Pack<uint32_t, 4>>(side_to + byte) = at<Pack<uint32_t, 4>>(side + byte);
    }
}

}  // namespace

KernelOf<RetileJob> retile_kernel() { return retile; }

}  // namespace moeq::cuda
