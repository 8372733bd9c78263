#pragma once

// Formats whose nibbles name the entries of a table. A byte permutation takes its selector in nibbles, so it looks
// up a word as it is stored, and the two quads in that word share the work.

#include "cuda/kernels/lane.hpp"

namespace moeq::cuda {

template <class F>
inline constexpr bool kMapsNibbles = requires { F::kCodes; };

/// A quad's nibbles: the low or the high ones of a word's bytes.
struct Nibbles {
    uint32_t word;
    bool high;

    /// For the four nibbles of one half of the word, a byte each: the entries of eight that their low bits name.
    MOEQ_DEVICE uint32_t among_eight(uint32_t first_four, uint32_t last_four, int half) const {
        return permute_bytes(in_register(first_four), last_four, mask_and_set(word, 0x77777777) >> (16 * half));
    }
    /// The same among sixteen.
    template <const uint8_t (&Table)[16]>
    MOEQ_DEVICE uint32_t entries(int half) const {
        return permute_bytes(among_eight(kTableWord<Table, 0>, kTableWord<Table, 1>, half),
                             among_eight(kTableWord<Table, 2>, kTableWord<Table, 3>, half),
                             mask_and_set(word >> 1, 0x44444444, in_register(0x32103210)) >> (16 * half));
    }
    template <const uint8_t (&Table)[16]>
    MOEQ_DEVICE uint32_t codes() const {
        return permute_bytes(entries<Table>(0), entries<Table>(1), high ? 0x7531 : 0x6420);
    }
};

/// Makes a format's `codes` say where its nibbles are.
template <class F, Memory Space>
struct NibbleLane : Lane<F, Space> {
    MOEQ_DEVICE Nibbles bits(int offset, int from, int /*width*/, int /*to*/ = 0) const {
        return {this->word(offset), from != 0};
    }
    MOEQ_DEVICE Nibbles run_bits(int offset, int run_offset, int from, int /*width*/, int /*to*/) const {
        return {this->template read<uint32_t, LoadWidth::sixteen_bytes>(offset, run_offset), from != 0};
    }
    template <const uint8_t (&Table)[16]>
    MOEQ_DEVICE static Nibbles map(Nibbles nibbles) {
        return nibbles;
    }
};

}  // namespace moeq::cuda
