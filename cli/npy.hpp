#pragma once

// NumPy's .npy files, as far as they hold floats.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <vector>

#include "moeq/matrix.hpp"

namespace moeq::cli {

/// In row-major order, with at least one dimension.
struct Array {
    DType dtype;
    std::vector<int64_t> shape;
    std::vector<std::byte> data;

    /// A row for each index of the leading dimensions.
    Matrix matrix();
};

/// Reads float16, float32 or float64, in either order of bytes and of elements. float64 becomes f32.
Array read_npy(const std::filesystem::path& path);

/// The file appears whole or not at all.
void write_npy(const std::filesystem::path& path, const Array& array);

}  // namespace moeq::cli
