#include "cpu/isa/neon_dot.hpp"

#include "cpu/kernels/tables.hpp"

namespace moeq::cpu {

constinit const ArithmeticKernels kNeonDotInt8 = Tables<NeonDot>::arithmetic<kInt8>();

}  // namespace moeq::cpu
