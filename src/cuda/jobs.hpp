#pragma once

// The boundary between host code and kernels: each kernel takes one of these, by value.

#include <cmath>
#include <cstdint>

#include "cuda/layout.hpp"
#include "moeq/activation.hpp"
#include "moeq/matrix.hpp"
#include "moeq/router.hpp"
#include "moeq/weights.hpp"

namespace moeq::cuda {

/// From a number of any type at the top of a word to f32, by the same instructions. A signed shift and a mask give a
/// float with a wrong exponent, which the factor mends.
struct Widening {
    int shift = 0;
    uint32_t mask = 0;
    uint32_t least_bits = 0;
    float factor = 1;
    float limit = INFINITY;  ///< From this magnitude on, the number was not finite, and becomes NaN.

    bool operator==(const Widening&) const = default;
};

/// A table as panels::ScaleTable copies it: [32 rows][group][row]. One that is not stored has no strides.
struct SideNumbers {
    /// Zero points come out this many times too small, since no factor is large enough.
    static constexpr float kZeroFactor = 64;

    int64_t first = 0;  ///< From the start of an expert's tiles.
    uint32_t group_bytes = 0;
    uint32_t row_bytes = 0;  ///< 0 if the 32 rows share a number.
    /// Byte permutations that take the first number of eight bytes, or that of the next row, to the top of a word.
    uint32_t selectors[2] = {};
    Widening widening;

    bool operator==(const SideNumbers&) const = default;
};

struct SideTable {
    SideNumbers scales;
    SideNumbers zeros;
    int64_t group_index;  ///< Where [col] starts, or 0.
    ScaleType type;
    /// A bias is a number of `zeros` times (bias_by_scale * scale + bias_as_stored), so that it can be a zero point.
    float bias_by_scale = -SideNumbers::kZeroFactor;
    float bias_as_stored = 0;
    int groups;
    int group_cols;
    /// col / group_cols is col * inverse >> inverse_shift, since a GPU divides slowly.
    uint32_t inverse;
    int inverse_shift;
    /// The distance from a row's scale to the one that it needs two chunks later, or more.
    int ahead_bytes;

    bool operator==(const SideTable&) const = default;
};

/// The matrices of some experts, each in a place of its own.
struct BankView {
    const uint8_t* data;
    int64_t place_bytes;
    int64_t panel_bytes;
    int rows;
    int cols;
    SideTable side;
};

/// Which expert each slot goes to. Slot s of token t is number t * ids.cols + s.
struct Slots {
    ConstMatrix ids;  ///< With no data, every slot goes to expert 0.
    int count;
    int experts;
    const int32_t* places;  ///< Each expert's place, or -1 to skip it. Null if it is the expert's number.
    int32_t* bad_id;        ///< Set to 1 by an id outside the range.
};

/// Rows of one expert that are multiplied together.
struct alignas(16) Run {
    int expert;
    int place;
    int first_row;
    int count;
};

/// Slots sorted by expert: a slot's row is first_row[expert] + rank[slot]. With no ids all are null, and rows are
/// slots.
struct Plan {
    int32_t* rank;       ///< [slot]: how many earlier slots have its expert.
    int32_t* counts;     ///< [expert]
    int32_t* first_row;  ///< [expert]
    Run* runs;
    int32_t* run_count;
    int longest_run;
};

/// Tokens for a product, as `TokenShape` lays them out.
struct Tokens {
    uint8_t* codes;
    uint8_t* scales;
    float* row_scales;  ///< Only for NVFP4.
    int64_t rows;
    /// For FP4: the distance between the two columns of a byte, which is that of the weights.
    int nibble_distance;
};

/// What turns a sum into a matrix's output: sum * expert_scales[expert] + bias[expert, row]. Either may be null.
struct Finish {
    const float* expert_scales;
    const float* bias;
    int rows;
};

/// The sums of a product, [split][token row][matrix row], to be added over the splits.
struct Sums {
    float* values;
    int64_t stride;
    int64_t split_stride;
    int splits;
    const float* row_scales;  ///< Of the tokens, or null.
    Finish finish;
};

struct PlanJob {
    Slots slots;
    Plan plan;
};

/// Rounds rows once, and writes them wherever the plan has their slots. They are rows of x, or if that has no data,
/// the activation of `gate` and `up`.
struct ScatterJob {
    Slots slots;
    Plan plan;
    ConstMatrix x;
    int slots_per_row;
    int cols;
    Sums gate;
    Sums up;
    Activation activation;
    ConstMatrix input_weights;  ///< Like the ids, or with no data.
    Precision rounding;
    Tokens out;
};

/// Rounds rows into the layout of `QuantizedActivations`.
struct QuantizeJob {
    ConstMatrix x;
    Precision precision;
    uint8_t* codes;
    uint8_t* scales;
    float* sums;
    float* row_scales;
    float* values;
};

/// Products of the plan's runs with one bank, or with those of up and gate in one format.
struct GemmJob {
    BankView banks[2];
    Sums out[2];
    bool gated;
    /// If it has codes, a gated SiLU of the sums goes there in their place, held like `tokens`.
    Tokens activated;
    Activation activation;
    int kernel_format;
    Plan plan;
    int dense_rows;  ///< If there is no plan.
    Tokens tokens;
    int row_blocks;
    int chunks;
    int chunks_per_split;
    int token_stages;
    int weight_stages;
};

/// The product of each slot's row of x with its expert, and with `activate`, the activation of that.
struct MatvecJob {
    Slots slots;
    BankView banks[2];  ///< The second is the gate, if it is in the same format.
    Finish finish[2];
    bool fused_gate;
    bool activate;
    /// Whether an earlier kernel of this call has read the ids, so that they can be used before it ends.
    bool ids_are_ready;
    const float* gate_values;  ///< Laid out like `out`, if the gate ran by itself.
    Activation activation;
    ConstMatrix input_weights;
    ConstMatrix x;
    int slots_per_row;
    /// A row of `out` is `base` + this many slots, times their `output_weights`. Either matrix may have no data.
    int slots_per_output;
    ConstMatrix output_weights;
    ConstMatrix base;
    Matrix out;
    int warps_per_slot;
    int panels;  ///< For a block: 1 or 2.
};

/// y[r] = base[r] + the sum over its slots of their weights times their sums. Null weights are 1, and no base is 0.
struct CombineJob {
    Slots slots;
    Plan plan;
    Sums sums;
    int slots_per_row;
    ConstMatrix weights;
    ConstMatrix base;
    Matrix y;
};

struct RouteJob {
    ConstMatrix logits;
    Matrix ids;
    Matrix weights;
    bool ids_are_given;
    int top_k;
    Scoring scoring;
    bool normalize;
    const float* bias;
    int groups;
    int top_groups;
    GroupScoring group_scoring;
    float scale;
    float* keys;  ///< Room for experts + groups floats for each token.
    int32_t* bad_id;
};

/// Adds `bias` to each row of logits, and looks up ids in `table`, [vocabulary, top_k]. Either may be null.
struct PrepareRoutingJob {
    Matrix logits;
    const float* bias;
    const int32_t* table;
    int64_t vocabulary;
    ConstMatrix token_ids;
    Matrix ids;
    int32_t* bad_id;
};

struct MapIdsJob {
    ConstMatrix table;
    ConstMatrix ids;
    Matrix mapped;
    int32_t* bad_id;
};

/// Sends every token to expert 0, with the sigmoid of its weight if `gated`, and otherwise with 1.
struct SharedRoutingJob {
    int32_t* ids;
    float* weights;
    int tokens;
    bool gated;
};

/// Gives the CPU what it needs of a hybrid call: dense copies in pinned memory. A source may have no rows. The experts'
/// places may change at any time, so they are read once, for the CPU and for the GPU.
struct MirrorJob {
    ConstMatrix from[3];
    void* to[3];
    const int32_t* places;
    int32_t* copies_of_places[2];
    int experts;
};

struct DequantizeJob {
    BankView bank;
    int kernel_format;
    const float* expert_scale;
    Matrix out;
};

/// Makes tiles of experts that the CPU has packed.
struct RetileJob {
    const uint8_t* from;
    int64_t from_expert_bytes;
    int64_t from_panel_bytes;
    uint8_t* to;
    int64_t to_expert_bytes;
    const uint32_t* sources;  ///< For each byte of an even panel's tile, then of an odd one's.
    int64_t side_bytes;       ///< Which follow the panels, and are copied as they are.
    int tile_bytes;
    int tiles_per_panel;
    int panels;
};

/// Shared memory, in bytes.
inline constexpr int kMatvecSharedPerWarp = 768;
inline constexpr int kGemmControlBytes = 1024;
inline constexpr int kMostTokenStages = 8, kMostWeightStages = 6, kMostGemmWarps = 16;
inline constexpr int kPanelsPerWarp = 2;
/// The most tokens that the smallest and the largest GEMM take at once.
inline constexpr int kShortestRun = 32, kLongestRun = 128, kLongestInt8Run = 64;
/// What each warp of a GEMM has to itself, besides its stages.
MOEQ_INLINE constexpr int gemm_room_bytes(Held held) {
    return held == Held::int8 ? kPanelsPerWarp * kPanelRows * kLineBytes : (held == Held::fp8 ? 4 * kLongestRun : 0);
}
/// Whether a GEMM with these tokens can write more of their kind.
MOEQ_INLINE constexpr bool gemm_activates(Held held) {
    return held == Held::bf16 || held == Held::int8 || held == Held::fp8;
}
/// The f32 product and dequantization work on this many rows and tokens, with a thread for each step.
inline constexpr int kFloatTile = 32, kFloatThreads = 128, kFloatSharedBytes = 2 * kFloatTile * (kChunkCols + 4) * 4;
inline constexpr int kRouteWarps = 4, kRouteSharedBytes = kRouteWarps * kMaxTopK * 12;
inline constexpr int kCombineThreads = 128, kSmallSharedBytes = 128;

}  // namespace moeq::cuda
