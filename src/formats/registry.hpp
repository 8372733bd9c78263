#pragma once

#include <cstdint>
#include <span>

#include "formats/block.hpp"

namespace moeq {

/// A format's constants, for code that is not a template over it.
struct FormatInfo {
    const char* name;
    int gguf_type;
    bool integer;
    bool block_scales;
    /// The kernels' block. A float format's rows may end inside it.
    int block_cols;
    int block_bytes;
    std::span<const format::Field> fields;
    /// Decodes a row, without its block scales.
    void (*decode_row)(const uint8_t* row, int64_t cols, float* out);

    /// The position in format::All.
    int index() const;
};

}  // namespace moeq
