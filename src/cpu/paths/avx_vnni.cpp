#include "cpu/isa/avx_vnni.hpp"

#include "cpu/kernels/tables.hpp"

namespace moeq::cpu {

constinit const ArithmeticKernels kAvxVnniInt8 = Tables<AvxVnni>::arithmetic<kInt8>();

}  // namespace moeq::cpu
