#pragma once

// A panel times some tokens, a chunk of columns at a time:
//
//     source bytes --pack--> packed chunk --expand--> expanded chunk --> register tiles
//
// Repacked weights skip the first arrow. The streaming kernel skips the second: its tiles decode in registers.
// `Product` is Int8Product or FloatProduct.

#include "cpu/kernels/chunk.hpp"
#include "cpu/kernels/pack.hpp"

namespace moeq::cpu {

/// Adds a chunk's products to `Tokens` rows of `out`, which the first chunk overwrites. Summing each chunk from zero
/// keeps long rows accurate.
template <class Isa, class Product, class W, int Tokens>
[[gnu::noinline]] void add_tile(const Chunk& chunk, const void* const* tokens, TileRow* out, Prefetcher& prefetcher) {
    using F32 = typename Isa::F32;
    Prefetcher ahead = prefetcher;
#pragma GCC unroll 1
    for (int row = 0; row < kPanelRows; row += Product::kVectors * Isa::kLanes) {
        F32 sums[Tokens][Product::kVectors] = {};
        Product::template multiply<W, Tokens>(chunk, row, tokens, ahead, sums);
        const auto for_each_sum = [&](auto visit) MOEQ_INLINE_LAMBDA {
            MOEQ_UNROLL
            for (int t = 0; t < Tokens; ++t) {
                MOEQ_UNROLL
                for (int v = 0; v < Product::kVectors; ++v) visit(sums[t][v], out[t].values + row + v * Isa::kLanes);
            }
        };
        if (chunk.first_col != 0) for_each_sum([](F32& sum, float* at) MOEQ_INLINE_LAMBDA { sum += load<F32>(at); });
        for_each_sum([](F32 sum, float* at) MOEQ_INLINE_LAMBDA { store(at, sum); });
    }
    prefetcher = ahead;
}

/// Covers `count` tokens with tiles of `Tokens`, and one smaller tile for the rest.
template <class Isa, class Product, class W, int Tokens>
MOEQ_INLINE void add_tiles(const Chunk& chunk, const void* const* tokens, int count, TileRow* out, Prefetcher& ahead) {
    for (; count >= Tokens; count -= Tokens, tokens += Tokens, out += Tokens) {
        add_tile<Isa, Product, W, Tokens>(chunk, tokens, out, ahead);
    }
    if constexpr (Tokens > 1) add_tiles<Isa, Product, W, Tokens - 1>(chunk, tokens, count, out, ahead);
}

template <class Isa, class Product, class F>
struct PanelKernel {
    using Packed = typename Product::template Packed<F>;
    using Expanded = typename Packed::Expanded;

    static constexpr int kStreamTokens = Product::template kStreamTokens<F>;
    static constexpr int kTileTokens = Product::template kTileTokens<Expanded>;
    static constexpr int kChunkBlocks = cpu::kChunkBlocks<F>;
    static constexpr int kChunkCols = kChunkBlocks * F::kBlockCols;
    static constexpr int kPackedBlockBytes = F::kBlockBytes * kPanelRows;

    /// How often the prefetcher ticks while this many blocks are multiplied.
    MOEQ_INLINE static int64_t ticks(const PanelProduct& job, int64_t blocks) {
        constexpr int kPasses = kPanelRows / (Product::kVectors * Isa::kLanes);
        const int64_t tiled = ceil_div(blocks * F::kBlockCols, Expanded::kBlockCols) *
                              Product::template kTicksPerBlock<Expanded> * ceil_div(job.count, kTileTokens);
        const int64_t streamed = blocks * Product::template kTicksPerBlock<Packed> * ceil_div(job.count, kStreamTokens);
        return kPasses * (job.expand ? tiled : streamed) + (job.panel.packed ? 0 : pack_ticks<F>(blocks));
    }

    /// A packed panel is read in order: what to fetch during the chunk that starts at block `first`.
    MOEQ_INLINE static Prefetcher next_chunk(const PanelProduct& job, int first, int blocks) {
        const int end = smaller(first + kChunkBlocks, blocks);
        const uint8_t* from = end < blocks ? job.panel.data + int64_t{end} * kPackedBlockBytes : job.next.data;
        const int wanted = smaller(kChunkBlocks, end < blocks ? blocks - end : blocks);
        return {from, wanted * kPackedBlockBytes, ticks(job, end - first), job.eager};
    }

    /// Both pointers are restricted, or every store would make the compiler decode the block's scales again.
    [[gnu::noinline]] static int expand(Chunk chunk, const uint8_t* __restrict data, uint8_t* __restrict out) {
        chunk.data = data;
        return Product::template expand<Packed>(chunk, out);
    }

    static void multiply(const PanelProduct& job) {
        alignas(64) uint8_t packed[kChunkBlocks * kPackedBlockBytes];
        alignas(64) uint8_t expanded[kChunkCols / Expanded::kBlockCols * Expanded::kBlockBytes * kPanelRows];
        const Panel& panel = job.panel;
        const auto blocks = static_cast<int>(ceil_div(panel.cols, F::kBlockCols));
        // A source panel is read across its rows, so all of it must have arrived before its first chunk.
        Prefetcher ahead;
        if (!panel.packed) ahead = {job.next.data, job.next.row_bytes * job.next.rows, ticks(job, blocks), job.eager};
        for (int first = 0; first < blocks; first += kChunkBlocks) {
            const int count = smaller(kChunkBlocks, blocks - first);
            Chunk chunk{packed, int64_t{first} * F::kBlockCols, count, panel.scales, panel.scale_shift};
            if (panel.packed) {
                ahead = next_chunk(job, first, blocks);
                chunk.data = panel.data + int64_t{first} * kPackedBlockBytes;
            } else {
                job.pack(panel, first, count, packed, ahead);
            }
            if (job.expand) {
                chunk.blocks = expand(chunk, chunk.data, expanded);
                chunk.data = expanded;
                add_tiles<Isa, Product, Expanded, kTileTokens>(chunk, job.tokens, job.count, job.out, ahead);
            } else {
                add_tiles<Isa, Product, Packed, kStreamTokens>(chunk, job.tokens, job.count, job.out, ahead);
            }
        }
    }
};

}  // namespace moeq::cpu
