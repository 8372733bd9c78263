#pragma once

// The caller's matrices, in any type and stride, and the slots that their ids stand for.

#include "cuda/jobs.hpp"
#include "cuda/kernels/warp.hpp"

namespace moeq::cuda {

/// `index` counts elements from the matrix's first.
MOEQ_DEVICE float read_float(const void* data, DType dtype, int64_t index) {
    if (dtype == DType::f32) return static_cast<const float*>(data)[index];
    const uint32_t half = static_cast<const uint16_t*>(data)[index];
    return dtype == DType::f16 ? from_f16(half) : as_float(half << 16);
}

MOEQ_DEVICE float read_float(const ConstMatrix& matrix, int64_t row, int64_t col) {
    return read_float(matrix.data, matrix.dtype, row * matrix.stride + col);
}

MOEQ_DEVICE void write_float(const Matrix& matrix, int64_t row, int64_t col, float value) {
    const int64_t index = row * matrix.stride + col;
    if (matrix.dtype == DType::f32) {
        static_cast<float*>(matrix.data)[index] = value;
    } else {
        static_cast<uint16_t*>(matrix.data)[index] =
            matrix.dtype == DType::f16 ? to_f16(value) : to_bf16_pair(value, 0);
    }
}

MOEQ_DEVICE int64_t read_integer(const void* data, DType dtype, int64_t index) {
    return dtype == DType::i32 ? static_cast<const int32_t*>(data)[index] : static_cast<const int64_t*>(data)[index];
}

MOEQ_DEVICE void write_integer(const Matrix& matrix, int64_t row, int64_t col, int value) {
    if (matrix.dtype == DType::i32) static_cast<int32_t*>(matrix.data)[row * matrix.stride + col] = value;
    if (matrix.dtype == DType::i64) static_cast<int64_t*>(matrix.data)[row * matrix.stride + col] = value;
}

/// Whether the quad at this element is whole and aligned.
MOEQ_DEVICE bool is_wide(const void* data, DType dtype, int64_t index, int64_t cols_left) {
    return cols_left >= 4 && ((reinterpret_cast<uintptr_t>(data) >> (dtype == DType::f32 ? 2 : 1)) + index) % 4 == 0;
}

/// Zeros past the row's end.
MOEQ_DEVICE Quad read_quad(const ConstMatrix& matrix, int64_t row, int col) {
    const int64_t index = row * matrix.stride + col;
    Quad quad = {};
    if (!is_wide(matrix.data, matrix.dtype, index, matrix.cols - col)) {
        MOEQ_ROLLED
        for (int64_t i = smaller<int64_t>(matrix.cols - col, 4) - 1; i >= 0; --i) {
            quad = {read_float(matrix.data, matrix.dtype, index + i), quad[0], quad[1], quad[2]};
        }
        return quad;
    }
    if (matrix.dtype == DType::f32) return at<Quad>(static_cast<const float*>(matrix.data) + index);
    const auto pairs = at<Pack<uint32_t, 2>>(static_cast<const uint16_t*>(matrix.data) + index);
    MOEQ_UNROLL
    for (int i = 0; i < 4; ++i) {
        const uint32_t half = pairs[i / 2] >> (i % 2 * 16);
        quad[i] = matrix.dtype == DType::f16 ? from_f16(half) : as_float(half << 16);
    }
    return quad;
}

MOEQ_DEVICE void write_quad(const Matrix& matrix, int64_t row, int col, const Quad& quad) {
    const int64_t index = row * matrix.stride + col;
    if (!is_wide(matrix.data, matrix.dtype, index, matrix.cols - col)) {
        MOEQ_UNROLL
        for (int i = 0; i < 4; ++i) {
            if (col + i < matrix.cols) write_float(matrix, row, col + i, quad[i]);
        }
    } else if (matrix.dtype == DType::f32) {
        at<Quad>(static_cast<float*>(matrix.data) + index) = quad;
    } else {
        const auto pair = [&](int i) {
            return matrix.dtype == DType::f16 ? to_f16(quad[i]) | to_f16(quad[i + 1]) << 16
                                              : to_bf16_pair(quad[i], quad[i + 1]);
        };
        at<Pack<uint32_t, 2>>(static_cast<uint16_t*>(matrix.data) + index) = {pair(0), pair(2)};
    }
}

/// A slot's element in a matrix that is shaped like the ids.
MOEQ_DEVICE int64_t slot_index(const ConstMatrix& matrix, unsigned slot) {
    const auto cols = static_cast<unsigned>(matrix.cols);
    return matrix.stride == matrix.cols ? slot : slot / cols * matrix.stride + slot % cols;
}

/// 1 if the matrix has no data.
MOEQ_DEVICE float weight_of(const ConstMatrix& weights, int slot) {
    return weights.data != nullptr ? read_float(weights.data, weights.dtype, slot_index(weights, slot)) : 1;
}

MOEQ_DEVICE int place_of(const Slots& slots, int expert) {
    return slots.places != nullptr ? slots.places[expert] : expert;
}

/// -1 if the slot is skipped.
MOEQ_DEVICE int expert_of(const Slots& slots, int slot) {
    if (slots.ids.data == nullptr) return 0;
    const int64_t id = read_integer(slots.ids.data, slots.ids.dtype, slot_index(slots.ids, slot));
    if (id >= 0 && id < slots.experts) return place_of(slots, static_cast<int>(id)) >= 0 ? static_cast<int>(id) : -1;
    if (id != -1) *slots.bad_id = 1;
    return -1;
}

/// Of a slot that has this expert.
MOEQ_DEVICE int row_of(const Plan& plan, int slot, int expert) {
    return plan.rank != nullptr ? plan.first_row[expert] + plan.rank[slot] : slot;
}

}  // namespace moeq::cuda
