#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "moeq/context.hpp"
#include "moeq/export.h"

namespace moeq {

/// The narrowest type that activations may be multiplied in. The values are those of `moeq_precision`.
enum class Precision { automatic = 0, int8 = 1, f32 = 2, bf16 = 3, f16 = 4, fp8 = 5, mxfp4 = 6, nvfp4 = 7 };

/// The kernel family. The values are those of `moeq_kernel`.
enum class Kernel {
    automatic = 0,  ///< By each expert's token count.
    matvec = 1,     ///< Decodes weights in registers as they stream by.
    gemm = 2,       ///< Expands weights into cache once, for many tokens.
};

/// From a name as Python and the command line spell it: "auto", "int8", "gemm".
MOEQ_API Precision parse_precision(std::string_view name);
MOEQ_API Kernel parse_kernel(std::string_view name);
MOEQ_API const char* precision_name(Precision precision);

/// What every operator takes.
struct Options {
    Context context = {};
    Precision precision = Precision::automatic;
    Kernel kernel = Kernel::automatic;
    /// Promises a token the same bits alone or in any batch.
    bool batch_invariant = false;
    /// False computes from the bytes of `Weights`, which must then outlive the operator.
    bool repack = true;
};

/// Seconds spent in each stage.
struct StageTimes {
    double route = 0;
    double plan = 0;
    double quantize = 0;
    double gate_up = 0;
    /// The down product, on the CPU with the weighted sum, or the products of a Linear.
    double down = 0;
    /// The weighted sum, on a GPU.
    double combine = 0;
};

/// What every call takes.
struct CallOptions {
    /// A `cudaStream_t`. Other devices have none.
    void* stream = nullptr;
    /// If set, the call adds its times here, and waits for a GPU to do so.
    StageTimes* times = nullptr;
    /// Optional, for Experts and Layer: a byte for each expert, in the host's memory. An expert whose byte is not 0
    /// lives elsewhere, and its slots count as empty.
    std::span<const uint8_t> mask = {};
};

}  // namespace moeq
