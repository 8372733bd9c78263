#include "cpu/isa/neon_i8mm.hpp"

#include "cpu/kernels/pair_product.hpp"
#include "cpu/kernels/tables.hpp"

namespace moeq::cpu {

constinit const MatrixKernels kNeonI8mmInt8 = Tables<NeonI8mm>::matrix<kInt8, PairProduct<NeonI8mm>>();

}  // namespace moeq::cpu
