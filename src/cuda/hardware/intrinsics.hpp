#pragma once

// Everything that kernels ask of the GPU. tests/emulation/intrinsics.hpp has the same names for the host, so that the
// kernels' source also runs there.
//
// In the fragments of matrix instructions, g is lane / 4 and t is lane % 4.

#include <cuda_fp16.h>

#include <cstdint>

#include "support/compiler.hpp"

#define MOEQ_DEVICE __device__ __forceinline__
#define MOEQ_DEVICE_CALL inline __device__ __noinline__
#define MOEQ_DEVICE_TABLE __device__ const
#define MOEQ_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
#define MOEQ_ROLLED _Pragma("unroll 1")
#define MOEQ_JOB __grid_constant__ const

#ifdef __CUDA_ARCH__
#define MOEQ_ARCH __CUDA_ARCH__
#else
#define MOEQ_ARCH 0
#endif

namespace moeq::cuda {

MOEQ_DEVICE int thread_index() { return threadIdx.x; }
MOEQ_DEVICE int block_threads() { return blockDim.x; }
MOEQ_DEVICE int block_index() { return blockIdx.x; }
MOEQ_DEVICE int grid_blocks() { return gridDim.x; }

MOEQ_DEVICE uint8_t* shared_memory() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return memory;
}
MOEQ_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

MOEQ_DEVICE void sync_block() { __syncthreads(); }
MOEQ_DEVICE void sync_warp() { __syncwarp(); }
template <class T>
MOEQ_DEVICE T shuffle(T value, int lane) {
    return __shfl_sync(~0U, value, lane);
}
template <class T>
MOEQ_DEVICE T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(~0U, value, mask);
}
MOEQ_DEVICE uint32_t ballot(bool condition) { return __ballot_sync(~0U, condition); }
MOEQ_DEVICE int count_bits(uint32_t word) { return __popc(word); }

/// Counts to `count` in shared memory and starts again. Accesses before any arrival precede those after the last.
MOEQ_DEVICE bool arrives_last(uint32_t* counter, uint32_t count) {
    uint32_t before;
    asm volatile("atom.acq_rel.cta.shared.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "r"(shared_address(counter)), "r"(count - 1)
                 : "memory");
    return before == count - 1;
}

/// With dependent launch a kernel starts while the one before it runs. This waits for that, and lets the next start.
MOEQ_DEVICE void wait_for_earlier_kernels() {
#if MOEQ_ARCH >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

enum class Memory { global, shared };

/// Two or four words of weights in one load. The compiler takes memory to be constant here, and would otherwise split
/// the load again, so an address in shared memory must come through `landed`.
template <Memory Space, int Count>
MOEQ_DEVICE void load_words(uint32_t (&words)[Count], const uint8_t* from) {
    if constexpr (Space == Memory::shared && Count == 4) {
        asm("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
            : "r"(shared_address(from)));
    } else if constexpr (Space == Memory::shared) {
        asm("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(shared_address(from)));
    } else if constexpr (Count == 4) {
        asm("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
            : "l"(from));
    } else {
        asm("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
    }
}

/// Two words of global memory that no running kernel writes. Unlike `load_words`, it uses the read-only cache.
MOEQ_DEVICE void read_only(uint32_t (&words)[2], uintptr_t from) {
    const uint2 both = __ldg(reinterpret_cast<const uint2*>(from));
    words[0] = both.x;
    words[1] = both.y;
}
/// Keeps a value in registers, where the compiler would work it out again in every turn of a loop.
MOEQ_DEVICE const uint8_t* computed_once(const uint8_t* address) {
    asm("" : "+l"(address));
    return address;
}
MOEQ_DEVICE uint32_t computed_once(uint32_t value) {
    asm("" : "+r"(value));
    return value;
}
/// Starts to bring a line into the nearest cache. Any address will do.
MOEQ_DEVICE void touch(const uint8_t* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

/// `?:` that the compiler cannot turn into a branch.
MOEQ_DEVICE float choose(bool condition, float where_true, float where_false) {
    asm("{ .reg .pred is; setp.ne.b32 is, %2, 0; selp.f32 %0, %0, %1, is; }"
        : "+f"(where_true)
        : "f"(where_false), "r"(int{condition}));
    return where_true;
}

/// The same address in shared memory, which nothing reads any earlier than this.
MOEQ_DEVICE const uint8_t* landed(const uint8_t* address) {
    uint32_t offset = __cvta_generic_to_shared(address);
    asm volatile("" : "+r"(offset)::"memory");
    return static_cast<const uint8_t*>(__cvta_shared_to_generic(offset));
}

/// Byte i of the result is byte (selector >> 4 i) % 8 of {low, high}, or its sign if bit 3 of that nibble is set.
MOEQ_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}
/// An instruction takes one constant. For another this keeps a register, which the assembler would otherwise fill anew
/// for each use.
MOEQ_DEVICE uint32_t in_register(uint32_t constant) {
    uint32_t zero;
    asm("mov.u32 %0, %%tid.y;" : "=r"(zero));
    return constant | zero;
}
/// (word & mask) | bits, as one instruction that the compiler does not take apart.
MOEQ_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits = 0) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}
MOEQ_DEVICE uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t where_clear) {
    asm("lop3.b32 %0, %0, %1, %2, 0xCA;" : "+r"(mask) : "r"(where_set), "r"(where_clear));
    return mask;
}
/// sum + four unsigned bytes times four signed ones.
MOEQ_DEVICE int dot4(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
    return sum;
}

/// sum + two signed halves times the two signed bytes at the low end of a word.
MOEQ_DEVICE int dot2(uint32_t halves, uint32_t bytes, int sum) {
    asm("dp2a.lo.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
    return sum;
}

/// Costs nothing as an operand of the next.
MOEQ_DEVICE uint32_t half_twice(uint32_t word, int half) {
    if (half == 0) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(word));
    if (half == 1) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(word));
    return word;
}
/// a * b + c on pairs of bf16, rounded once. Subnormals count.
MOEQ_DEVICE uint32_t fma_bf16_pairs(uint32_t a, uint32_t b, uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

/// 1 / (1 + e^-value), to about six digits.
MOEQ_DEVICE float sigmoid(float value) {
    float power, inverse;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.44269504F));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
    return inverse;
}
/// Either gives NaN if an operand is.
MOEQ_DEVICE float at_most(float value, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
}
MOEQ_DEVICE float at_least(float value, float limit) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
}

/// The low one, with no instruction to mask it.
MOEQ_DEVICE float from_byte(uint32_t word) {
    float value;
    asm("cvt.rn.f32.u8 %0, %1;" : "=f"(value) : "r"(word));
    return value;
}
MOEQ_DEVICE float from_f16(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
MOEQ_DEVICE uint32_t to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }
MOEQ_DEVICE uint32_t to_bf16_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
/// Needs sm_89. Saturates, and keeps NaN.
MOEQ_DEVICE uint16_t to_e4m3_pair(float low, float high) {
    uint16_t pair = 0;
#if MOEQ_ARCH >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
    return pair;
}
/// The two E4M3 codes in the low half of a word.
MOEQ_DEVICE void from_e4m3_pair(uint32_t codes, float& low, float& high) {
#if MOEQ_ARCH >= 890
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
    constexpr float kFactor = 1;
#else
    // As in format::FP8::value.
    const uint32_t moved = permute_bytes(codes, 0, 0x1404);
    const uint32_t magnitudes = (moved >> 1) & 0x3F803F80;
    const uint32_t halves = (moved & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    constexpr float kFactor = 256;
#endif
    low = from_f16(halves) * kFactor;
    high = from_f16(halves >> 16) * kFactor;
}

// ---- Asynchronous copies. Sizes and addresses are multiples of 16, and a whole warp makes each call. ----

#if MOEQ_ARCH >= 900
MOEQ_DEVICE bool is_elected() {
    uint32_t elected;
    asm volatile("{ .reg .pred mine; elect.sync _|mine, -1; selp.b32 %0, 1, 0, mine; }" : "=r"(elected));
    return elected != 0;
}
#endif

MOEQ_DEVICE void prefetch(const uint8_t* from, int bytes) {
#if MOEQ_ARCH >= 900
    if (is_elected()) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
    MOEQ_ROLLED
    for (int at = threadIdx.x % 32 * 64; at < bytes; at += 32 * 64) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from + at));
    }
#endif
}

/// Flips its phase when the copies of one `commit_copies` have landed.
using Barrier = uint64_t;

/// By one thread, before a `sync_block`.
MOEQ_DEVICE void init_barrier(Barrier* barrier) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "n"(MOEQ_ARCH >= 900 ? 1 : 32)
                 : "memory");
#if MOEQ_ARCH >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

MOEQ_DEVICE void copy_to_shared(uint8_t* to, const uint8_t* from, int bytes, Barrier* barrier) {
#if MOEQ_ARCH >= 900
    if (!is_elected()) return;
    asm volatile(
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
#else
    MOEQ_ROLLED
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to + at)), "l"(from + at)
                     : "memory");
    }
#endif
}

/// Ends the copies of one phase, which have this many bytes together.
MOEQ_DEVICE void commit_copies(Barrier* barrier, int bytes) {
#if MOEQ_ARCH >= 900
    if (!is_elected()) return;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
#else
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
#endif
}

/// Until the phase of this parity is over. If it never is, the launch fails in the end, and does not hang.
MOEQ_DEVICE void wait_for_copies(Barrier* barrier, int parity) {
#if MOEQ_ARCH >= 900
#define MOEQ_WAIT "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n @done bra DONE;\n"
#else
#define MOEQ_WAIT "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n @done bra DONE;\n"
#endif
    asm volatile("{ .reg .pred done; .reg .u32 tries;\n" MOEQ_WAIT "mov.u32 tries, 0x10000000;\n AGAIN:" MOEQ_WAIT
                 "sub.u32 tries, tries, 1; setp.eq.u32 done, tries, 0; @!done bra AGAIN;\n trap;\n DONE: }" ::"r"(
                     shared_address(barrier)),
                 "r"(parity)
                 : "memory");
#undef MOEQ_WAIT
}

// ---- Matrix instructions of one warp: sums[16 x 8] += a[16 x K] * b[K x 8], where K is 32 bytes. ----
//
// a[0] has bytes 4 t to 4 t + 3 of row g, a[1] those of row g + 8, and a[2] and a[3] the same 16 bytes further on.
// b[0] and b[1] likewise for column g. sums[0] and sums[1] are columns 2 t and 2 t + 1 of row g, and the others of
// row g + 8.

/// Lanes 8 i to 8 i + 7 point at the 16-byte rows of matrix i, and words[i] gets word t of its row g.
MOEQ_DEVICE void load_matrices(uint32_t (&words)[4], const uint8_t* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
}

MOEQ_DEVICE void load_matrices(uint32_t (&words)[2], const uint8_t* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(shared_address(row))
                 : "memory");
}

#define MOEQ_SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOEQ_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define MOEQ_MMA_OPERANDS " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"

enum class Operands { bf16, e4m3 };

/// E4M3 needs sm_89.
template <Operands Type>
MOEQ_DEVICE void mma(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
    if constexpr (Type == Operands::bf16) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" MOEQ_MMA_OPERANDS ";"
                     : MOEQ_SUMS4(0)
                     : MOEQ_A, "r"(b[0]), "r"(b[1]));
    } else {
#if MOEQ_ARCH >= 890
        asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32" MOEQ_MMA_OPERANDS ";"
                     : MOEQ_SUMS4(0)
                     : MOEQ_A, "r"(b[0]), "r"(b[1]));
#else
        __trap();
#endif
    }
}

/// sums = start + unsigned a times signed b. With 16 columns there are only the first halves of a and b.
template <int Cols>
MOEQ_DEVICE void mma_int8(int (&sums)[4], const uint32_t* a, const uint32_t* b, const int (&start)[4]) {
#define MOEQ_MMA_INT8(k, a_and_b, ...)                                                            \
    asm volatile("mma.sync.aligned.m16n8k" #k ".row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, " a_and_b \
                 ", {%4, %5, %6, %7};"                                                            \
                 : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])                     \
                 : "r"(start[0]), "r"(start[1]), "r"(start[2]), "r"(start[3]), __VA_ARGS__)
    if constexpr (Cols == 32) MOEQ_MMA_INT8(32, "{%8, %9, %10, %11}, {%12, %13}", MOEQ_A, "r"(b[0]), "r"(b[1]));
    if constexpr (Cols == 16) MOEQ_MMA_INT8(16, "{%8, %9}, {%10}", "r"(a[0]), "r"(a[1]), "r"(b[0]));
#undef MOEQ_MMA_INT8
}

/// E2M1 on sm_120, with an E8M0 scale for each 32 columns or an E4M3 one for each 16, a byte each. They are those of
/// row g + 8 t where t < 2, and of column g where t = 0.
template <int GroupCols>
MOEQ_DEVICE void mma_fp4(float* sums, const uint32_t (&a)[4], const uint32_t* b, uint32_t a_scales, uint32_t b_scales) {
#if __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 12
#define MOEQ_MMA_FP4(count, type)                                                \
    asm volatile("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::" count \
                 ".m16n8k64.row.col.f32.e2m1.e2m1."                              \
                 "f32." type MOEQ_MMA_OPERANDS ", {%10}, {0, 0}, {%11}, {0, 0};" \
                 : MOEQ_SUMS4(0)                                                 \
                 : MOEQ_A, "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))
    if constexpr (GroupCols == 32) MOEQ_MMA_FP4("2X", "ue8m0");
    if constexpr (GroupCols == 16) MOEQ_MMA_FP4("4X", "ue4m3");
#undef MOEQ_MMA_FP4
#else
    __trap();
#endif
}

// ---- Matrix instructions of four warps, on sm_90a. Each warp has its own a and sums, as above. ----

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
MOEQ_DEVICE bool has_wgmma() { return true; }
#define MOEQ_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
MOEQ_DEVICE bool has_wgmma() { return false; }
#define MOEQ_ON_HOPPER(...)
#endif

/// Before instructions that read these words. Neither they nor the sums may be touched until the wait.
MOEQ_DEVICE void begin_wgmma(uint32_t (&a)[4][4]) {
    MOEQ_UNROLL
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
    MOEQ_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory");
}

/// sums[4 j] on gets columns 8 j to 8 j + 7. b is in shared memory as its descriptor says; without `add`, sums are set.
template <Operands Type, int Columns>
MOEQ_DEVICE void wgmma(float* sums, const uint32_t (&a)[4], uint64_t b, bool add) {
#define MOEQ_WGMMA_OF(shape_and_types, tail, sum_names, a_and_b, add_name, ...)                           \
    MOEQ_ON_HOPPER("{ .reg .pred add; setp.ne.b32 add, " add_name                                         \
                   ", 0;\n wgmma.mma_async.sync.aligned.m64" shape_and_types " {" sum_names "}, " a_and_b \
                   ", add, 1, 1" tail "; }" : __VA_ARGS__ : MOEQ_A,                                       \
                   "l"(b), "r"(int{add}))
#define MOEQ_WGMMA(n, ...)                                             \
    if constexpr (Columns == n && Type == Operands::bf16) {            \
        MOEQ_WGMMA_OF("n" #n "k16.f32.bf16.bf16", ", 0", __VA_ARGS__); \
    } else if constexpr (Columns == n) {                               \
        MOEQ_WGMMA_OF("n" #n "k32.f32.e4m3.e4m3", "", __VA_ARGS__);    \
    }
#define MOEQ_NAMES8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define MOEQ_NAMES16 MOEQ_NAMES8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOEQ_NAMES32 MOEQ_NAMES16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define MOEQ_NAMES48 MOEQ_NAMES32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MOEQ_NAMES64 MOEQ_NAMES48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOEQ_SUMS16(i) MOEQ_SUMS4(i), MOEQ_SUMS4(i + 4), MOEQ_SUMS4(i + 8), MOEQ_SUMS4(i + 12)
    static_assert(Columns == 32 || Columns == 64 || Columns == 128);
    MOEQ_WGMMA(32, MOEQ_NAMES16, "{%16, %17, %18, %19}, %20", "%21", MOEQ_SUMS16(0))
    MOEQ_WGMMA(64, MOEQ_NAMES32, "{%32, %33, %34, %35}, %36", "%37", MOEQ_SUMS16(0), MOEQ_SUMS16(16))
    MOEQ_WGMMA(128, MOEQ_NAMES64, "{%64, %65, %66, %67}, %68", "%69", MOEQ_SUMS16(0), MOEQ_SUMS16(16), MOEQ_SUMS16(32),
               MOEQ_SUMS16(48))
}

/// Ends a batch of those instructions.
MOEQ_DEVICE void commit_wgmma() { MOEQ_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory"); }

/// Until no more than the last `Pending` batches are under way.
template <int Pending>
MOEQ_DEVICE void wait_for_wgmma() {
    MOEQ_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// After a wait: keeps the compiler from reading these sums before it.
template <int Count>
MOEQ_DEVICE void sums_have_landed(float* sums) {
    MOEQ_UNROLL
    for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

}  // namespace moeq::cuda
