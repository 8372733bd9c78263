// The boundary between host code and kernels: each kernel takes one of these. Both sides compile this file, so it is
// C++14, and its pointers are the GPU's addresses.

#ifndef MOEQ_METAL_JOBS_HPP
#define MOEQ_METAL_JOBS_HPP

#ifdef __METAL_VERSION__
#include <metal_stdlib>
#define MOEQ_ON_GPU device
#else
#include <cstdint>
#define MOEQ_ON_GPU
#endif

namespace moeq {  // NOLINT(modernize-concat-nested-namespaces)
namespace msl {

enum Sizes : int32_t {
    kLanes = 32,  ///< The threads of a SIMD-group, the rows of a panel, and the columns of a step.
    kSlice = 8,   ///< The side of a SIMD-group matrix.
    kMostTileTokens = 64,
    kGatherSimds = 4,
    kMatvecSplits = 4,  ///< SIMD-groups that share the columns of a panel.
    kCombineSimds = 4,
};

enum Marks : int32_t { kNoGate = -1, kPadding = -1 };

// These have the values of DType, ScaleType and Activation::Kind.
enum ElementType : int32_t { kF32, kF16, kBf16, kE8m0, kE4m3 };
enum Function : int32_t { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSitu };

/// Weights as the CPU packs them (cpu/path.hpp, weights/scale_table.hpp). All pointers but the first may be null.
struct Bank {
    MOEQ_ON_GPU const uint8_t* panels;       ///< [expert][panel]
    MOEQ_ON_GPU const uint8_t* scales;       ///< [expert][panel][group][scale_rows]
    MOEQ_ON_GPU const uint8_t* zeros;        ///< [expert][panel][group][row]
    MOEQ_ON_GPU const int32_t* group_index;  ///< [expert][col]
    MOEQ_ON_GPU const float* expert_scales;
    MOEQ_ON_GPU const float* bias;  ///< [expert][row]
    MOEQ_ON_GPU int8_t* exponents;  ///< [expert][panel][row]: an f16 operand is the weight over 2 to this power.
    int64_t panel_bytes;
    int32_t panel_count;
    int32_t rows;
    int32_t cols;
    int32_t scale_type;
    int32_t scale_rows;
    int32_t groups;
    int32_t group_cols;
    int32_t usual_zero;
    int32_t zero_bytes;  ///< They are biases of `scale_type` if it is over 1.
};

/// Rows of one expert that are multiplied together. Tile i starts at row i * kTileTokens.
struct Tile {
    int32_t expert;
    int32_t count;  ///< The rest is padding.
};

/// MTLDispatchThreadgroupsIndirectArguments
struct Grid {
    uint32_t width;
    uint32_t height;
    uint32_t depth;
};

/// Slots sorted by expert, and for one expert in their own order. Slot s of token t is number t * top_k + s.
struct Plan {
    MOEQ_ON_GPU const int32_t* ids;  ///< [slot], -1 for an empty one.
    MOEQ_ON_GPU int32_t* counts;     ///< [expert]
    MOEQ_ON_GPU int32_t* first_tile;
    MOEQ_ON_GPU Tile* tiles;
    MOEQ_ON_GPU int32_t* slot_of_row;  ///< Or kPadding. Null if there is no plan, and rows are not moved.
    MOEQ_ON_GPU Grid* grids;           ///< Their height becomes the number of tiles.
    int32_t grid_count;
    int32_t slots;
    int32_t experts;
};

/// The input of a product: rows of f16 or f32, with zeros up to whole steps.
struct Operands {
    MOEQ_ON_GPU uint8_t* values;
    MOEQ_ON_GPU int32_t* exponents;  ///< [row]: an operand is the value over 2 to this power.
    int32_t stride;
    int32_t slots_per_source;  ///< That share a row of what was gathered.
};

struct MeasureJob {
    Bank bank;
};

struct GatherJob {
    MOEQ_ON_GPU const uint8_t* source;
    MOEQ_ON_GPU const int32_t* slot_of_row;
    Operands out;
    int32_t source_type;
    int32_t cols;
};

/// moeq::Activation
struct Activation {
    int32_t function;
    float alpha;
    float gate_limit;
    float up_limit;
    float output_limit;
    float up_offset;
};

struct ProductJob {
    Bank banks[2];  ///< The second is the gate.
    Plan plan;
    Operands in;
    MOEQ_ON_GPU const float* input_weights;  ///< [slot], or null.
    MOEQ_ON_GPU float* out;                  ///< [slot][row]
    Activation activation;
    int32_t activate;
    int32_t tile_panels;
};

/// out[t] = base[t] + the sum over its slots that are not empty of weights * products. `base` and `weights` may be
/// null.
struct CombineJob {
    MOEQ_ON_GPU const float* products;
    MOEQ_ON_GPU const int32_t* ids;
    MOEQ_ON_GPU const float* weights;
    MOEQ_ON_GPU const float* base;
    MOEQ_ON_GPU uint8_t* out;
    int32_t out_type;
    int32_t cols;
    int32_t slots_per_row;
};

}  // namespace msl
}  // namespace moeq

#endif
