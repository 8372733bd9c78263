#pragma once

#include "formats/block.hpp"
#include "support/arithmetic.hpp"

namespace moeq::format {

/// 32 codes with no gaps between them, from the low bits up, as MLX and compressed-tensors have them. Side scales, zero
/// points and biases are those of UInt8.
///
/// Codes that straddle words are slow to decode, so packing regroups them. Each word then has a quad in the low bits
/// of its bytes, and the other quads follow each other through the bits that are spare.
template <int Bits>
struct BitRun : IntegerFormat {
    static constexpr int kBlockCols = 32, kBlockBytes = 4 * Bits, kMaxCode = (1 << Bits) - 1, kZero = kHasBias;
    static constexpr int kMiddle = 1 << (Bits - 1);
    static constexpr SideScales kSideScales = {1, 128, ScaleType::f16, true, kMiddle};
    static constexpr float kSideFactor = 1;
    static constexpr Field kFields[] = {{4, 4}, {4, Bits - 4}};
    static constexpr bool kRegrouped = true;
    static constexpr Encoding kEncoding = {.levels = {-kMiddle, kMiddle - 1}};

    static float reference(const uint8_t* block, int col) {
        int code = 0;
        for (int bit = 0; bit < Bits; ++bit) code |= bit_field(block, col * Bits + bit, 1) << bit;
        return static_cast<float>(code - kMiddle);
    }
    static void encode(const Quantized& q, uint8_t* block) {
        for (int at = 0; at < kBlockCols * Bits; ++at)
            set_bit_field(block, at, 1, (q.codes[at / Bits] + kMiddle) >> (at % Bits));
    }

    MOEQ_INLINE static auto codes(const auto& b, int /*step*/, int quad) {
        return join(quad, [&](int word, int from, int width, int to)
                              MOEQ_INLINE_LAMBDA { return b.bits(4 * word, from, width, to); });
    }
    MOEQ_INLINE static auto scale(const auto& b, int /*step*/, int group) { return b.side_scale(group); }
    MOEQ_INLINE static auto bias(const auto& b, int /*step*/, int group) { return b.side_bias(group); }

    /// `packed` starts as zeros.
    template <class Word>
    MOEQ_INLINE static void regroup(const Word* source, Word* packed) {
        MOEQ_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
            const int word = 4 * Bits * quad / 32, shift = 4 * Bits * quad % 32;
            Word run = source[word] >> shift;
            if (shift + 4 * Bits > 32) run |= source[word + 1] << (32 - shift);
            const Word halves = (run & kPair) | ((run << (2 * kSpare)) & (kPair << 16));
            const Word bytes = (halves & kEvenCodes) | ((halves << kSpare) & (kEvenCodes << 8));
            MOEQ_UNROLL
            for (int bit = 0; bit < Bits; ++bit) {
                const Piece piece = piece_from(quad, bit);
                if (piece.width != 0) packed[piece.word] |= moved(bytes, bit, piece.width, piece.from);
            }
        }
    }
    /// `source` starts as zeros.
    template <class Word>
    MOEQ_INLINE static void ungroup(const Word* packed, Word* source) {
        MOEQ_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
            const Word bytes = join(quad, [&](int word, int from, int width, int to)
                                              MOEQ_INLINE_LAMBDA { return moved(packed[word], from, width, to); });
            const Word halves = (bytes & kEvenCodes) | ((bytes & (kEvenCodes << 8)) >> kSpare);
            const Word run = (halves & kPair) | ((halves & (kPair << 16)) >> (2 * kSpare));
            const int word = 4 * Bits * quad / 32, shift = 4 * Bits * quad % 32;
            source[word] |= run << shift;
            if (shift + 4 * Bits > 32) source[word + 1] |= run >> (32 - shift);
        }
    }

  private:
    static constexpr int kSpare = 8 - Bits;
    static constexpr uint32_t kPair = (1U << (2 * Bits)) - 1, kEvenCodes = kMaxCode * 0x10001U;

    /// Some bits of each byte of a packed word.
    struct Piece {
        int word;
        int from;
        int width;
    };
    /// The piece that starts at this bit of a quad's codes. It has no width if none does.
    MOEQ_INLINE static constexpr Piece piece_from(int quad, int bit) {
        if (quad < Bits) return {quad, 0, bit == 0 ? Bits : 0};
        const int place = (quad - Bits) * Bits + bit, used = place % kSpare;
        return {place / kSpare, Bits + used, bit == 0 || used == 0 ? smaller(kSpare - used, Bits - bit) : 0};
    }
    MOEQ_INLINE static auto join(int quad, auto read) {
        const Piece first = piece_from(quad, 0);
        auto bytes = read(first.word, first.from, first.width, 0);
        MOEQ_UNROLL
        for (int bit = 1; bit < Bits; ++bit) {
            const Piece piece = piece_from(quad, bit);
            if (piece.width != 0) bytes = bytes | read(piece.word, piece.from, piece.width, bit);
        }
        return bytes;
    }
    template <class Word>
    MOEQ_INLINE static Word moved(Word bytes, int from, int width, int to) {
        return (from >= to ? bytes >> (from - to) : bytes << (to - from)) & (0x01010101U * (((1U << width) - 1) << to));
    }
};

struct UInt5 : BitRun<5> {
    static constexpr const char* kName = "uint5";
};

struct UInt6 : BitRun<6> {
    static constexpr const char* kName = "uint6";
};

}  // namespace moeq::format
