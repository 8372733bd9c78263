#include "cpu/isa/avx512_bf16.hpp"

#include "cpu/kernels/tables.hpp"

namespace moeq::cpu {

constinit const ArithmeticKernels kAvx512Bf16 = Tables<Avx512Bf16>::arithmetic<kBf16>();

}  // namespace moeq::cpu
