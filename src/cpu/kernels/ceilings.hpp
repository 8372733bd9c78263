#pragma once

// The fastest that a path can read and multiply: what benchmarks compare kernels with.

#include <cstddef>

#include "cpu/isa/vectors.hpp"
#include "cpu/path.hpp"

namespace moeq::cpu {

template <class Isa>
struct Ceilings {
    using F32 = typename Isa::F32;
    using U32 = typename Isa::U32;

    /// Enough independent sums to hide any latency.
    static constexpr int kChains = 12;

    MOEQ_INLINE static void keep(auto vector) { asm volatile("" : : "m"(vector)); }

    /// In four streams, which read a tenth faster than one.
    static void read(const uint8_t* data, size_t bytes) {
        constexpr size_t kStreams = 4;
        const size_t length = bytes / kStreams;
        U32 seen{};
        for (const uint8_t* first = data; first < data + length; first += 64) {
            MOEQ_UNROLL
            for (size_t stream = 0; stream < kStreams; ++stream) {
                const uint8_t* line = first + stream * length;
                __builtin_prefetch(line + 2048);
                MOEQ_UNROLL
                for (size_t at = 0; at < 64; at += sizeof seen) seen |= load<U32>(line + at);
            }
        }
        keep(seen);
    }

    /// Repeats `sum = step(sum, operand)`, which is `operations` multiplies and adds in each lane.
    template <class Sum, class Operand>
    MOEQ_INLINE static double repeat(int64_t rounds, int operations, auto step) {
        Sum sums[kChains];
        Operand operand{};
        MOEQ_UNROLL
        for (Sum& sum : sums) sum = Sum{};
        for (int64_t round = 0; round < rounds; ++round) {
            MOEQ_UNROLL
            for (Sum& sum : sums) {
                operand = Isa::opaque(operand);
                sum = step(sum, operand);
            }
        }
        MOEQ_UNROLL
        for (const Sum sum : sums) keep(sum);
        return static_cast<double>(rounds) * kChains * Isa::kLanes * operations;
    }

    template <Arithmetic A, bool InTiles>
    static double spin(int64_t rounds) {
        if constexpr (InTiles) {
            return Isa::template spin_tiles<A>(rounds);
        } else if constexpr (A == kInt8) {
            using Partial = typename Isa::Partial;
            return repeat<Partial, U32>(
                rounds, requires { Isa::octets_of; } ? 16 : 8,
                [](Partial sum, U32 v) { return Isa::dot_add(sum, v, v); });
        } else if constexpr (A == kBf16) {
            return repeat<F32, U32>(rounds, 4, [](F32 sum, U32 v) { return Isa::dot_pairs(v, v, sum); });
        } else {
            return repeat<F32, F32>(rounds, 2, [](F32 sum, F32 v) { return Isa::fma(v, v, sum); });
        }
    }
};

}  // namespace moeq::cpu
