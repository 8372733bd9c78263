#pragma once

// Which element of a matrix each thread's registers hold, from the PTX manual. Elements are numbered from the low bits
// of the first register, and `per_word` of them fit in one. fragments_check.cpp compares all this with CuTe.

namespace moeq::emulation {

struct Element {
    int row;  ///< For B, the column.
    int k;    ///< For the sums, the column.
};

/// Also for wgmma, whose four warps have 16 rows each.
constexpr Element a_element(int thread, int index, int per_word) {
    const int word = index / per_word;
    return {thread / 32 * 16 + thread % 32 / 4 + word % 2 * 8,
            (word / 2 * 4 + thread % 4) * per_word + index % per_word};
}

constexpr Element b_element(int lane, int index, int per_word) {
    return {lane / 4, (index / per_word * 4 + lane % 4) * per_word + index % per_word};
}

constexpr Element sum_element(int thread, int index) {
    return {thread / 32 * 16 + thread % 32 / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}

/// The lanes whose registers give the block scales, with selectors of 0.
constexpr int a_scale_lane(int row) { return row % 8 * 4 + row / 8; }
constexpr int b_scale_lane(int column) { return column * 4; }

/// The 128-byte swizzle of an address in shared memory.
constexpr unsigned swizzle_128(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace moeq::emulation
