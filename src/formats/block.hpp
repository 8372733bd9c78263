#pragma once

// What a format says about itself. docs/adding-a-format.md walks through writing one.
//
// Every format has:
//   kName, kGgufType          its name, and its ggml_type number or kNotInGguf
//   kBlockCols, kBlockBytes   the block that kernels work on
//   kFields                   the block's bytes, in order, as runs of 1-, 2- or 4-byte units
//   reference(block, col)     one weight, in plain scalar code: the definition that kernels are tested against
//
// Kernels decode many rows at once, one row in each vector lane or GPU thread, through an object `b` whose offsets are
// those of the source block (cpu/kernels/lanes.hpp, cuda/kernels/lane.hpp, metal/writer/lane.hpp). Tables are template
// arguments, so that a GPU can have its own copy. An IntegerFormat is cut into steps of 32 columns, and has:
//   codes(b, step, quad)      the unsigned codes of 4 of the step's columns, a byte each, up to kMaxCode
//   scale(b, step, group)     for each kGroupCols of the step's columns: weight = scale * (code - kZero)
//   bias(b, step, group)      only if kZero is kHasBias: weight = scale * code + bias
// `quad` and `group` are always constants, and `step` may not be. A FloatFormat has:
//   value(b, col)             the weight itself
//   bf16_pair(b, pair)        only if kExactInBf16: columns 2 * pair and 2 * pair + 1, in the halves of a word
//
// For `quantize`, an IntegerFormat adds kEncoding and encode (formats/encoding.hpp), and a FloatFormat adds
//   encode(value, to)         one weight

#include <cstdint>

#include "formats/encoding.hpp"
#include "formats/scalars.hpp"
#include "support/compiler.hpp"

namespace moeq::format {

/// `count` units of `unit_bytes`. Packing moves whole units, so a decoder must read each at its own size. A GPU aligns
/// each field by itself, so codes and scales should not share one.
struct Field {
    int unit_bytes;
    int count;
    /// For words of consecutive columns, this many bits each: packing deals them to the word's four bytes in turn, so
    /// that a shift and a mask give a quad.
    int dealt_bits = 0;
};

/// Swaps each bit with the one whose position has bits `high` and `low` exchanged.
template <class Word>
MOEQ_INLINE Word swap_positions(Word word, int high, int low) {
    const auto where_set = [](int bit) MOEQ_INLINE_LAMBDA { return ~(0xFFFFFFFFU / ((1U << (1 << bit)) + 1)); };
    const int distance = (1 << high) - (1 << low);
    const Word differing = ((word >> distance) ^ word) & (where_set(low) & ~where_set(high));
    return word ^ differing ^ (differing << distance);
}

template <class Word>
MOEQ_INLINE Word deal(Word word, int bits) {
    return swap_positions(swap_positions(word, 4, bits / 2 + 1), 3, bits / 2);
}

template <class Word>
MOEQ_INLINE Word undeal(Word word, int bits) {
    return swap_positions(swap_positions(word, 3, bits / 2), 4, bits / 2 + 1);
}

/// A quad of a dealt field, moved to bit `to` of each byte.
MOEQ_INLINE auto dealt_quad(const auto& b, int offset, int bits, int quad, int to = 0) {
    const int in_word = quad % (8 / bits);
    const int from = bits == 1 ? in_word % 2 * 4 + in_word / 2 : in_word * bits;
    return b.bits(offset + quad / (8 / bits) * 4, from, bits, to);
}

/// `?:` on lanes, which is a function so that Metal's lane can overload it.
MOEQ_INLINE auto either(auto condition, auto where_true, auto where_false) {
    return condition ? where_true : where_false;
}

inline constexpr int kNotInGguf = -1;
inline constexpr int kHasBias = -1;
inline constexpr int kWholeRow = -1;

/// Scales that are stored apart from the codes, in `Weights::scales`.
struct SideScales {
    /// The weights that share one; no rows if the format has no such scales.
    int rows = 0;
    int cols = 0;
    /// What `quantize` writes.
    ScaleType type = ScaleType::f32;
    /// Whether `Weights::block` may name other rows and columns.
    bool adjustable = false;
    /// The code that means zero, if `Weights::zero_points` or `Weights::biases` may take its place. Otherwise 0.
    int usual_zero = 0;
};

/// Whether a packed panel may keep one side scale for all its rows. Narrower formats hardly ever have such blocks, and
/// their GPU kernels are shorter for knowing it.
constexpr bool may_share_scales(int block_cols, int block_bytes) { return block_bytes >= block_cols; }

struct AnyFormat {
    static constexpr int kGgufType = kNotInGguf;
    static constexpr SideScales kSideScales = {};
    /// Whether kernels get side scales, and what they are multiplied by on the way.
    static constexpr float kSideFactor = 0;
    /// Rows are a multiple of this many columns. 0 for kBlockCols.
    static constexpr int kUnitCols = 0;
    static constexpr bool kExactInBf16 = false;
    /// Of 1024 entries or more.
    static constexpr bool kLargeCodebook = false;
    /// False for a variant of another format, which only kernels know.
    static constexpr bool kListed = true;
    /// Whether packing moves bits between a block's words, with `regroup(source, packed)` and its inverse `ungroup`.
    /// Such a block is 16 to 32 bytes of words.
    static constexpr bool kRegrouped = false;
    /// For the variants in widened.hpp.
    static constexpr bool kWidened = false;
};

struct IntegerFormat : AnyFormat {
    static constexpr bool kInteger = true;
    static constexpr int kGroupCols = 32;
    /// At most a shift and a mask for each quad, and plain scales.
    static constexpr bool kCheapCodes = false;
    /// Each code of a long block is put together from two fields, or taken from a number's digits.
    static constexpr bool kSplitCodes = false;
    /// Whether a step starts with `look_up(b, step)`, which fills `b.entries` for `codes`.
    static constexpr bool kCodebook = false;
};

struct FloatFormat : AnyFormat {
    static constexpr bool kInteger = false;
    static constexpr int kBlockBytes = 16, kUnitCols = 1;
};

/// The `index`-th number of `bits` bits, counting from the low end of the first byte.
inline int bit_field(const uint8_t* bytes, int index, int bits) {
    return (bytes[index * bits / 8] >> (index * bits % 8)) & ((1 << bits) - 1);
}

/// Where a column's bits are when each `run` bytes hold `run` columns in their lowest bits, the next `run` columns
/// above those, and so on: an index for `bit_field`.
constexpr int layered(int col, int run, int bits) {
    const int layers = 8 / bits;
    return (col / (run * layers) * run + col % run) * layers + col / run % layers;
}

/// A quad of such a field in every lane, moved to bit `to` of each byte. `run` is 16 or 32.
MOEQ_INLINE auto layered_quad(const auto& b, int offset, int run, int bits, int step, int quad, int to = 0) {
    const unsigned layers = 8 / bits;
    const unsigned layer = step * (32 / run) + 4 * quad / run;
    return b.run_bits(offset + 4 * quad % run, layer / layers * run, layer % layers * bits, bits, to);
}

}  // namespace moeq::format
