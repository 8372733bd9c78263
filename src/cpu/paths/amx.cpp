#include "cpu/isa/amx.hpp"

#include "cpu/kernels/tables.hpp"
#include "cpu/kernels/tile_bf16_product.hpp"
#include "cpu/kernels/tile_int8_product.hpp"

namespace moeq::cpu {

constinit const MatrixKernels kAmxInt8 = Tables<Amx>::matrix<kInt8, TileInt8Product<Amx>>();
constinit const MatrixKernels kAmxBf16 = Tables<Amx>::matrix<kBf16, TileBf16Product<Amx>>();

}  // namespace moeq::cpu
