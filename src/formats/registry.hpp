#pragma once

#include <cstdint>
#include <span>

#include "formats/block.hpp"
#include "support/compiler.hpp"

namespace moeq {

/// A format's constants, for code that is not a template over it. formats/block.hpp explains them.
struct FormatInfo {
    const char* name;
    int gguf_type;
    bool listed;
    format::SideScales side_scales;
    bool kernels_take_scales;
    /// The kernels' block, and the unit that rows are made of. Rows may end inside a block.
    int block_cols;
    int block_bytes;
    int unit_cols;
    std::span<const format::Field> fields;
    /// Decodes a row, without its side scales.
    void (*decode_row)(const uint8_t* row, int64_t cols, float* out);

    /// An integer format that can be written has the first two, and a float format the third.
    const format::Encoding* encoding;
    void (*encode_unit)(const format::Quantized& numbers, uint8_t* unit);
    void (*encode_value)(float value, uint8_t* to);

    /// For a widened variant (formats/widened.hpp), in place of `decode_row`: restores blocks of its source.
    void (*narrow)(const uint8_t* wide, int64_t blocks, uint8_t* out);
    bool large_codebook;

    bool writable() const { return encoding != nullptr || encode_value != nullptr; }
    /// The position in format::AllOnCpu, which starts with format::All.
    MOEQ_TOOLS_API int index() const;
    /// Null if it has no such variant.
    const FormatInfo* widened() const;
};

/// What kernels see in these weights: their format, or a variant of it.
MOEQ_TOOLS_API const FormatInfo& kernel_format(const Weights& weights);

}  // namespace moeq
