#pragma once

// Matrix instructions. Those of one warp are `combine` functions for `meet`.

#include <cstdint>

namespace moeq::emulation {

struct MatrixLoad {
    uint32_t* words;
    const uint8_t* row;
    int count;
};

/// Unsigned a, and signed b.
struct IntegerMultiply {
    int cols;
    int* sums;
    const uint32_t* a;
    const uint32_t* b;
    const int* start;
};

struct Multiply {
    int bits;  ///< 16 for bf16, 8 for E4M3, 4 for E2M1.
    float* sums;
    const uint32_t* a;
    /// For one warp.
    const uint32_t* b = nullptr;
    int scale_cols = 0;
    uint32_t a_scales = 0;
    uint32_t b_scales = 0;
    /// For four.
    uint64_t descriptor = 0;
    int columns = 8;
    bool add = true;
};

void load_matrices(void* const* loads);
void multiply_in_warp(void* const* multiplies);
void multiply_integers(void* const* multiplies);

/// Those of four warps happen only when they are waited for, so that touching their operands too early shows.
void start_multiply(const Multiply& multiply);
void commit_multiplies();
void wait_for_multiplies(int pending_batches);

}  // namespace moeq::emulation
