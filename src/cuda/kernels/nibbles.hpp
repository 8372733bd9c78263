#pragma once

// Formats whose codes are nibbles, or the entries of a table that nibbles name. A byte permutation takes its selector
// in nibbles, so it looks up a word as it is stored, and the two quads in that word share the work.

#include "cuda/kernels/lane.hpp"

namespace moeq::cuda {

template <class F>
inline constexpr bool kMapsNibbles = requires { F::kCodes; };

template <class F>
inline constexpr bool kIsNibbles = !kMapsNibbles<F> && requires { requires F::kMaxCode == 15 && !F::kCodebook; };

/// A table of 16 bytes as distances from a centre. One half of it must lie above that and the other below, by less
/// than 128.
struct Distances {
    uint32_t centres;
    uint32_t words[4] = {};
    bool first_is_above;

    constexpr Distances(const uint8_t (&table)[16], int centre)
        : centres(centre * 0x01010101U), first_is_above(table[7] > centre) {
        for (int i = 0; i < 16; ++i) {
            const int distance = (i < 8) == first_is_above ? table[i] - centre : centre - table[i];
            words[i / 4] |= uint32_t(distance) << (i % 4 * 8);
        }
    }
    constexpr bool is_valid() const { return ((words[0] | words[1] | words[2] | words[3]) & 0x80808080) == 0; }
};

/// A quad's nibbles: the low or the high ones of a word's bytes.
struct Nibbles {
    uint32_t word;
    bool high;

    /// For the four nibbles of one half of the word, a byte each. Bit 3 of a selector asks for a byte's sign, which is
    /// zero here, so each nibble finds a distance in one half of the table and nothing in the other.
    template <const uint8_t (&Table)[16], int Centre>
    MOEQ_DEVICE uint32_t entries(int half) const {
        constexpr Distances kOf(Table, Centre);
        static_assert(kOf.is_valid());
        const uint32_t selectors = word >> (16 * half);
        const uint32_t first = permute_bytes(in_register(kOf.words[0]), kOf.words[1], selectors);
        const uint32_t last = permute_bytes(in_register(kOf.words[2]), kOf.words[3], selectors ^ 0x8888);
        return kOf.first_is_above ? kOf.centres + first - last : kOf.centres + last - first;
    }
    template <const uint8_t (&Table)[16], int Centre>
    MOEQ_DEVICE uint32_t codes() const {
        return permute_bytes(entries<Table, Centre>(0), entries<Table, Centre>(1), high ? 0x7531 : 0x6420);
    }
    /// Two of them, each under the byte `above`.
    template <const uint8_t (&Table)[16], int Centre>
    MOEQ_DEVICE uint32_t pair(int half, uint32_t above) const {
        return permute_bytes(entries<Table, Centre>(half), above, high ? 0x4341 : 0x4240);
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
