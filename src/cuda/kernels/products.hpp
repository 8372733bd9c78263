#pragma once

// A warp's product of one chunk of its panels with up to 128 tokens.
// Weights are the instruction's A operand, in registers, and tokens its B operand, in shared memory. `add` calls
// `release_weights` once it has read the tiles.

#include "cuda/kernels/pairs.hpp"

namespace moeq::cuda {

/// [panel][group of tokens][row 2 g, then 2 g + 1][token 2 t, then 2 t + 1]
template <int Tokens>
using WarpSums = float[kPanelsPerWarp][Tokens / 2];
/// A panel's A operands for one line of the tokens.
using LineWeights = uint32_t[4][4];
/// The tokens of one `wgmma`: enough for its full rate, and half of the longest run, so that a short one skips the
/// rest.
inline constexpr int kSpan = 64;

struct ChunkOperands {
    const Panel* panels;
    const uint8_t* tiles;
    int chunk;
    bool is_first;
    const uint8_t* codes;
    const uint8_t* scales;
    int tokens;
    /// The warp's own, in shared memory.
    uint8_t* room;

    template <class F>
    MOEQ_DEVICE const uint8_t* tile(int panel) const {
        constexpr int kBytes = kTile<F>.bytes;
        return tiles + panel * kBytes;
    }
    template <class F>
    MOEQ_DEVICE Step<F, Memory::shared> step(int panel, int odd, float side_times = 1) const {
        return {panels[panel], tile<F>(panel), static_cast<unsigned>(chunk), odd, side_times};
    }
};

/// B operands for two instructions, from 64 bytes of one group's line.
MOEQ_DEVICE void load_tokens(uint32_t (&b)[4], const uint8_t* line, int half) {
    load_matrices(b, line + swizzled(lane_index() % 8, 64 * half + lane_index() / 8 * 16));
}

/// The two half lines that go with a `LineWeights`.
struct HalfLines {
    struct {
        int line;
        int half;
    } of[2] = {{0, 0}, {0, 1}};
};

/// One group of tokens and both panels, with `mma`.
template <Operands Type>
MOEQ_DEVICE void multiply_group(float* first, float* second, const LineWeights (&a)[kPanelsPerWarp],
                                const uint8_t* lines, HalfLines halves = {}) {
    MOEQ_UNROLL
    for (int half = 0; half < 2; ++half) {
        uint32_t b[4];
        load_tokens(b, lines + halves.of[half].line * kLineGroupBytes, halves.of[half].half);
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) mma<Type>(i % 2 == 0 ? first : second, a[i % 2][2 * half + i / 2], b + i / 2 * 2);
    }
}

/// Starts `Tokens` of them and one panel, with `wgmma`. Their groups are `GroupBytes` apart. A register of sums must
/// always go through instructions of one width, or the assembler makes each wait for the last.
template <Operands Type, int Tokens, int GroupBytes>
MOEQ_DEVICE void start_span(float* sums, const LineWeights& a, const uint8_t* lines, bool add, HalfLines halves = {}) {
    constexpr uint64_t kSwizzled128 = uint64_t{1} << 62;
    const uint32_t start = shared_address(lines) / 16;
    MOEQ_UNROLL
    for (int i = 0; i < 4; ++i) {
        const int byte = halves.of[i / 2].line * kLineGroupBytes + 64 * halves.of[i / 2].half + 32 * (i % 2);
        wgmma<Type, Tokens>(sums, a[i], kSwizzled128 | uint64_t{GroupBytes / 16} << 32 | (start + byte / 16),
                            add || i != 0);
    }
}

/// For scales that are stored apart, for two scales and two biases in a step, or to convert floats.
template <class F>
constexpr bool needs_more_registers() {
    if constexpr (F::kInteger) return F::kSideFactor != 0 || (F::kGroupCols == 16 && F::kZero == format::kHasBias);
    return F::kSideFactor != 0 || !F::kExactInBf16;
}

/// Any format: the weights become bf16 in registers. With `wgmma`, one panel is decoded while the other is multiplied.
template <class F, int Longest>
struct Bf16Product {
    using Format = F;
    static constexpr int kLongest = Longest;
    /// As many as a processor has registers for.
    static constexpr int kMostWarps =
        larger((Longest == 32 ? 16 : (Longest == 64 ? 12 : 8)) - (needs_more_registers<F>() ? 4 : 0), 8);
    static constexpr Held kHeld = Held::bf16;
    static constexpr int kGroupBytes = 2 * kLineGroupBytes;

    MOEQ_DEVICE static void add(WarpSums<kLongest>& sums, const ChunkOperands& in, auto release_weights) {
        const bool is_short = has_wgmma() && kLongest > kSpan && in.tokens <= kSpan;
        is_short ? add_tokens<smaller(kLongest, kSpan)>(sums, in) : add_tokens<kLongest>(sums, in);
        release_weights();
    }

    /// A turn takes both nibbles of a byte, also where they are 16 columns apart, so that it is looked up once.
    MOEQ_DEVICE static HalfLines halves_of(int turn) {
        if (kMapsNibbles<F> && F::kSideFactor == 0 && group_cols_of<F>() == kStepCols) return {{{0, turn}, {1, turn}}};
        return {{{turn, 0}, {turn, 1}}};
    }

    template <int Tokens>
    MOEQ_DEVICE static void add_tokens(WarpSums<kLongest>& sums, const ChunkOperands& in) {
        const auto row = [&](int panel, int odd) {
            return PairStep<F>(in.step<F>(panel, odd, PairStep<F>::kSideTimes));
        };
        const PairStep<F> rows[kPanelsPerWarp][2] = {{row(0, 0), row(0, 1)}, {row(1, 0), row(1, 1)}};
        LineWeights a[kPanelsPerWarp];
        MOEQ_UNROLL
        for (int turn = 0; turn < 2; ++turn) {
            const HalfLines halves = halves_of(turn);
            MOEQ_UNROLL
            for (int panel = 0; panel < kPanelsPerWarp; ++panel) {
                if (turn != 0) wait_for_wgmma<1>();
                MOEQ_UNROLL
                for (int i = 0; i < 8; ++i) {
                    const auto [line, half] = halves.of[i / 4];
                    const Pack<uint32_t, 2> pairs = rows[panel][i % 2].weights(4 * line + 2 * half + i / 2 % 2);
                    a[panel][i / 2][i % 2] = pairs[0];
                    a[panel][i / 2][i % 2 + 2] = pairs[1];
                }
                if (!has_wgmma()) continue;
                begin_wgmma(a[panel]);
                MOEQ_UNROLL
                for (int first = 0; first < Tokens; first += kSpan) {
                    start_span<Operands::bf16, smaller(Tokens, kSpan), kGroupBytes>(
                        sums[panel] + first / 2, a[panel], in.codes + first / kGroupRows * kGroupBytes, true, halves);
                }
                commit_wgmma();
            }
            MOEQ_UNROLL
            for (int group = 0; group < Tokens / kGroupRows; ++group) {
                if (has_wgmma() || group * kGroupRows >= in.tokens) break;
                multiply_group<Operands::bf16>(sums[0] + 4 * group, sums[1] + 4 * group, a,
                                               in.codes + group * kGroupBytes, halves);
            }
        }
        wait_for_wgmma<0>();
        MOEQ_UNROLL
        for (auto& of_panel : sums) sums_have_landed<Tokens / 2>(of_panel);
    }
};

}  // namespace moeq::cuda
