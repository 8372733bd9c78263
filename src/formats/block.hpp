#pragma once

// What a format says about itself. docs/architecture.md walks through adding one.
//
// Every format has:
//   kName, kGgufType          its name, and its ggml_type number or kNotInGguf
//   kBlockCols, kBlockBytes   the block that kernels work on
//   kFields                   the block's bytes, in order, as runs of 1-, 2- or 4-byte units
//   reference(block, col)     one weight, in plain scalar code: the definition that kernels are tested against
//
// Kernels decode many rows at once, one row in each vector lane, through a `Lanes` object (cpu/kernels/lanes.hpp)
// whose offsets are those of the source block. For that, an IntegerFormat has:
//   codes(b, quad)            the unsigned codes of columns 4 * quad to 4 * quad + 3, a byte each, up to kMaxCode
//   scale(b, group)           for each kGroupCols columns: weight = scale * (code - kZero)
//   bias(b, group)            only if kZero is kHasBias: weight = scale * code + bias
// and a FloatFormat has:
//   value(b, col)             the weight itself
//   bf16_pair(b, pair)        only if kExactInBf16: columns 2 * pair and 2 * pair + 1, in the halves of a word

#include <cstdint>

#include "formats/scalars.hpp"
#include "support/compiler.hpp"

namespace moeq::format {

/// `count` units of `unit_bytes`. Packing moves whole units, so a decoder must read each at its own size.
struct Field {
    int unit_bytes;
    int count;
};

inline constexpr int kNotInGguf = -1;
inline constexpr int kHasBias = -1;

struct IntegerFormat {
    static constexpr bool kInteger = true;
    static constexpr bool kBlockScales = false;
    static constexpr bool kExactInBf16 = false;
    static constexpr int kGroupCols = 32;
    /// At most a shift and a mask for each quad, and plain scales.
    static constexpr bool kCheapCodes = false;
};

/// One number to a weight, so rows may end inside a kernel's 16-byte block.
struct FloatFormat {
    static constexpr bool kInteger = false;
    static constexpr bool kBlockScales = false;
    static constexpr bool kExactInBf16 = false;
    static constexpr int kBlockBytes = 16;
};

/// ggml's usual order for 32 nibbles: byte j holds column j low and column j + 16 high.
inline int split_nibble(const uint8_t* bytes, int col) { return (bytes[col % 16] >> (col / 16 * 4)) & 15; }

/// The same for a quad of every lane.
template <class Lanes>
MOEQ_INLINE auto split_nibbles(const Lanes& b, int offset, int quad) {
    return b.bits(offset + quad % 4 * 4, quad / 4 * 4, 4);
}

}  // namespace moeq::format
