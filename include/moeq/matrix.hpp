#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace moeq {

/// The values are those of `moeq_dtype` in the C API.
enum class DType { f32 = 0, f16 = 1, bf16 = 2, i32 = 3, i64 = 4 };

constexpr int64_t size_of(DType dtype) {
    if (dtype == DType::i64) return 8;
    return dtype == DType::f16 || dtype == DType::bf16 ? 2 : 4;
}

/// The DType of a C++ type. 16-bit floats have none: name their DType.
template <class T>
    requires std::is_same_v<T, float> || std::is_same_v<T, int32_t> || std::is_same_v<T, int64_t>
inline constexpr DType dtype_of = std::is_same_v<T, float> ? DType::f32 : (sizeof(T) == 4 ? DType::i32 : DType::i64);

/// A view of a row-major matrix, one token to a row.
template <class Void>
struct BasicMatrix {
    Void* data = nullptr;
    DType dtype = DType::f32;
    int64_t rows = 0;
    int64_t cols = 0;
    int64_t stride = 0;  ///< Elements from one row to the next.

    BasicMatrix() = default;
    /// A stride of 0 means `cols`.
    BasicMatrix(Void* data, DType dtype, int64_t rows, int64_t cols, int64_t stride = 0)
        : data(data), dtype(dtype), rows(rows), cols(cols), stride(stride != 0 ? stride : cols) {}
    template <class T>
    BasicMatrix(T* data, int64_t rows, int64_t cols, int64_t stride = 0)
        : BasicMatrix(data, dtype_of<std::remove_const_t<T>>, rows, cols, stride) {}
    template <class Other>
        requires std::is_convertible_v<Other*, Void*>
    BasicMatrix(const BasicMatrix<Other>& other)
        : BasicMatrix(other.data, other.dtype, other.rows, other.cols, other.stride) {}

    /// The address of an element.
    Void* at(int64_t row, int64_t col = 0) const {
        using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
        return static_cast<Byte*>(data) + (row * stride + col) * size_of(dtype);
    }
    BasicMatrix slice(int64_t first_row, int64_t count) const { return {at(first_row), dtype, count, cols, stride}; }
};

using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;

}  // namespace moeq
