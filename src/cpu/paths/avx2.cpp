#include "cpu/isa/avx2.hpp"

#include "cpu/kernels/make_path.hpp"

namespace moeq::cpu {

constinit const Path kAvx2Path = make_path<Avx2>();

}  // namespace moeq::cpu
