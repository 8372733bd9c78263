#include "cpu/isa/avx512_vnni.hpp"

#include "cpu/kernels/tables.hpp"

namespace moeq::cpu {

constinit const ArithmeticKernels kAvx512VnniInt8 = Tables<Avx512Vnni>::arithmetic<kInt8>();

}  // namespace moeq::cpu
