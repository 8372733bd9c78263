#include "cpu/isa/avx512_gather.hpp"

#include "cpu/kernels/tables.hpp"

namespace moeq::cpu {

constinit const ArithmeticKernels kAvx512GatherInt8 = Tables<Avx512Gather>::arithmetic<kInt8>(&kAvx512VnniInt8);

}  // namespace moeq::cpu
