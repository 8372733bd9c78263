#pragma once

// Helpers that both kernels and baseline code include must be inlined: the linker keeps one out-of-line copy of a
// function, and it might be the AVX-512 one.
#define MOEQ_INLINE [[gnu::always_inline]] inline
#define MOEQ_INLINE_LAMBDA __attribute__((always_inline))

// Unrolls the next loop completely, so that its index is a constant and its arrays are registers.
#define MOEQ_UNROLL _Pragma("GCC unroll 32")
