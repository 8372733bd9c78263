#pragma once

// src/cuda/hardware/intrinsics.hpp for the host, which has the documentation.

#include <bit>
#include <cmath>
#include <cstring>

#include "emulation/copies.hpp"
#include "emulation/tensor_cores.hpp"
#include "emulation/threads.hpp"
#include "formats/scalars.hpp"

#define MOEQ_DEVICE inline
#define MOEQ_DEVICE_CALL inline
#define MOEQ_DEVICE_TABLE inline constexpr
#define MOEQ_KERNEL(threads, blocks) void
#define MOEQ_ROLLED
#define MOEQ_JOB
// Nothing here needs constant indices, and unrolled loops are slow to compile.
#undef MOEQ_UNROLL
#define MOEQ_UNROLL

namespace moeq::cuda {

inline int thread_index() { return emulation::block.thread; }
inline int block_threads() { return emulation::block.threads; }
inline int block_index() { return emulation::block.index; }
inline int grid_blocks() { return emulation::block.count; }

inline uint8_t* shared_memory() { return emulation::block.shared.data(); }
inline uint32_t shared_address(const void* pointer) { return static_cast<const uint8_t*>(pointer) - shared_memory(); }

inline void sync_block() { emulation::meet(0, nullptr, nullptr); }
inline void sync_warp() { emulation::meet(32, nullptr, nullptr); }

template <class T>
T shuffle(T value, int lane) {
    struct Offer {
        T mine;
        int from;
        T result;
    } offer{value, lane, {}};
    emulation::meet(32, &offer, [](void* const* all) {
        for (int i = 0; i < 32; ++i) {
            auto& taker = *static_cast<Offer*>(all[i]);
            taker.result = static_cast<Offer*>(all[taker.from & 31])->mine;
        }
    });
    return offer.result;
}
template <class T>
T shuffle_xor(T value, int mask) {
    return shuffle(value, thread_index() ^ mask);
}
inline uint32_t ballot(bool condition) {
    uint32_t votes = condition ? 1U << (thread_index() % 32) : 0;
    emulation::meet(32, &votes, [](void* const* all) {
        uint32_t together = 0;
        for (int i = 0; i < 32; ++i) together |= *static_cast<uint32_t*>(all[i]);
        for (int i = 0; i < 32; ++i) *static_cast<uint32_t*>(all[i]) = together;
    });
    return votes;
}
inline int count_bits(uint32_t word) { return std::popcount(word); }

inline bool arrives_last(uint32_t* counter, uint32_t count) { return (*counter = (*counter + 1) % count) == 0; }
inline void wait_for_earlier_kernels() { emulation::block.waited_for_earlier_kernels = true; }

enum class Memory { global, shared };

template <Memory Space, int Count>
void load_words(uint32_t (&words)[Count], const uint8_t* from) {
    if (reinterpret_cast<uintptr_t>(from) % sizeof words != 0) emulation::fault("a misaligned load");
    std::memcpy(words, from, sizeof words);
}
inline void read_only(uint32_t (&words)[2], uintptr_t from) {
    load_words<Memory::global>(words, std::bit_cast<const uint8_t*>(from));
}
inline const uint8_t* computed_once(const uint8_t* address) { return address; }
inline uint32_t computed_once(uint32_t value) { return value; }
inline void touch(const uint8_t* /*address*/) {}
inline float choose(bool condition, float where_true, float where_false) {
    return condition ? where_true : where_false;
}
inline const uint8_t* landed(const uint8_t* address) { return address; }

[[gnu::noinline, gnu::no_sanitize_address]] inline uint32_t permute_bytes(uint32_t low, uint32_t high,
                                                                          uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i, selector >>= 4) {
        const auto byte = static_cast<int8_t>((uint64_t{high} << 32 | low) >> (selector % 8 * 8));
        result |= uint32_t{static_cast<uint8_t>((selector & 8) != 0 ? byte >> 7 : byte)} << (8 * i);
    }
    return result;
}
inline uint32_t in_register(uint32_t constant) { return constant; }
inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits = 0) { return (word & mask) | bits; }
inline uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t where_clear) {
    return (where_set & mask) | (where_clear & ~mask);
}
inline int dot4(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
    for (int at = 0; at < 32; at += 8)
        sum += static_cast<uint8_t>(unsigned_bytes >> at) * static_cast<int8_t>(signed_bytes >> at);
    return sum;
}
inline int dot2(uint32_t halves, uint32_t bytes, int sum) {
    return sum + static_cast<int16_t>(halves) * static_cast<int8_t>(bytes) +
           static_cast<int16_t>(halves >> 16) * static_cast<int8_t>(bytes >> 8);
}

inline uint32_t half_twice(uint32_t word, int half) { return (word >> (16 * half) & 0xFFFF) * 0x10001; }
[[gnu::noinline, gnu::no_sanitize_address]] inline uint32_t fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
    const auto half = [&](int at) -> uint32_t {
        return f32_to_bf16(
            static_cast<float>(double{bf16_to_f32(a >> at)} * bf16_to_f32(b >> at) + bf16_to_f32(c >> at)));
    };
    return half(0) | half(16) << 16;
}

inline float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }
inline float at_most(float value, float limit) { return limit < value || std::isnan(limit) ? limit : value; }
inline float at_least(float value, float limit) { return limit > value || std::isnan(limit) ? limit : value; }

inline float from_byte(uint32_t word) { return static_cast<float>(word & 255); }
inline float from_f16(uint32_t bits) { return f16_to_f32(bits); }
inline uint32_t to_f16(float value) { return f32_to_f16(value); }
inline uint32_t to_bf16_pair(float low, float high) { return f32_to_bf16(low) | uint32_t{f32_to_bf16(high)} << 16; }
inline uint16_t to_e4m3_pair(float low, float high) { return f32_to_e4m3(low) | f32_to_e4m3(high) << 8; }
inline void from_e4m3_pair(uint32_t codes, float& low, float& high) {
    low = e4m3_to_f32(codes);
    high = e4m3_to_f32(codes >> 8);
}

/// Touches both ends, so that AddressSanitizer sees them.
inline void prefetch(const uint8_t* from, int bytes) {
    if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0) emulation::fault("a misaligned prefetch");
    const volatile uint8_t* touched = from;
    static_cast<void>(touched[0] + touched[bytes - 1]);
}

struct Barrier {
    emulation::Barrier state;
};

inline void init_barrier(Barrier* barrier) { *barrier = {}; }
inline void copy_to_shared(uint8_t* to, const uint8_t* from, int bytes, Barrier* barrier) {
    if (thread_index() % 32 == 0) emulation::start_copy(to, from, bytes, &barrier->state);
}
inline void commit_copies(Barrier* barrier, int bytes) {
    if (thread_index() % 32 == 0) emulation::commit_copies(&barrier->state, bytes);
}
inline void wait_for_copies(Barrier* barrier, int parity) { emulation::wait_for_copies(&barrier->state, parity); }

template <int Count>
void load_matrices(uint32_t (&words)[Count], const uint8_t* row) {
    emulation::MatrixLoad mine{words, row, Count};
    emulation::meet(32, &mine, emulation::load_matrices);
}

enum class Operands { bf16 = 16, e4m3 = 8 };

template <Operands Type>
void mma(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
    emulation::Multiply mine{static_cast<int>(Type), sums, a, b};
    emulation::meet(32, &mine, emulation::multiply_in_warp);
}

template <int Cols>
void mma_int8(int (&sums)[4], const uint32_t* a, const uint32_t* b, const int (&start)[4]) {
    emulation::IntegerMultiply mine{Cols, sums, a, b, start};
    emulation::meet(32, &mine, emulation::multiply_integers);
}

template <int GroupCols>
void mma_fp4(float* sums, const uint32_t (&a)[4], const uint32_t* b, uint32_t a_scales, uint32_t b_scales) {
    emulation::Multiply mine{4, sums, a, b, GroupCols, a_scales, b_scales};
    emulation::meet(32, &mine, emulation::multiply_in_warp);
}

inline bool has_wgmma() { return emulation::architecture == 90; }
inline void begin_wgmma(uint32_t (& /*a*/)[4][4]) {}

template <Operands Type, int Columns>
void wgmma(float* sums, const uint32_t (&a)[4], uint64_t b, bool add) {
    emulation::start_multiply(
        {.bits = static_cast<int>(Type), .sums = sums, .a = a, .descriptor = b, .columns = Columns, .add = add});
}
inline void commit_wgmma() { emulation::commit_multiplies(); }
template <int Pending>
void wait_for_wgmma() {
    emulation::wait_for_multiplies(Pending);
}
template <int Count>
void sums_have_landed(float* /*sums*/) {}

}  // namespace moeq::cuda
