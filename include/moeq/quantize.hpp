#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moeq/context.hpp"
#include "moeq/export.h"
#include "moeq/matrix.hpp"
#include "moeq/options.hpp"
#include "moeq/weights.hpp"

namespace moeq {

struct QuantizeOptions {
    /// Optional, [cols] or [experts, cols]: how much each column's squared error counts. Float formats ignore it.
    std::span<const float> importance = {};
    /// As in Weights.
    BlockShape block = {};
    Context context = {};
};

/// Searches for the weights with the least squared error. values: [experts * rows, cols]. The result owns its bytes,
/// which do not depend on the threads. IQ1, IQ2 and IQ3 are Status::unsupported.
MOEQ_API Weights quantize(ConstMatrix values, Format format, int64_t experts = 1, const QuantizeOptions& options = {});

/// Tokens as a precision rounds them: value = code * scale of its block * scale of its row.
///
///     precision   codes                          scales                         row scales
///     int8        int8                           f32 for 32 columns, and sums
///     fp8         E4M3                           f32 for 128
///     mxfp4       E2M1, even columns low         E8M0 for 32
///     nvfp4       likewise                       E4M3 for 16                    yes
///     bf16        bf16
///     f16         f16                                                           1, or a power of 2 that makes it fit
///
/// Rows follow each other with no gaps, and a row's last block may be short.
struct QuantizedActivations {
    int64_t rows = 0;
    int64_t cols = 0;
    std::vector<uint8_t> codes = {};
    /// 0 if there are no block scales.
    int block_cols = 0;
    ScaleType scale_type = ScaleType::f32;
    std::vector<uint8_t> scales = {};
    /// For each block, the sum of its values.
    std::vector<float> sums = {};
    std::vector<float> row_scales = {};
    /// [rows, cols]: what the codes stand for.
    std::vector<float> values = {};
};

MOEQ_API QuantizedActivations quantize_activations(ConstMatrix x, Precision precision, const Context& context = {});

}  // namespace moeq
