#include "cpu/isa/avx512.hpp"

#include "cpu/kernels/make_path.hpp"

namespace moeq::cpu {

constinit const Path kAvx512Path = make_path<Avx512>();

}  // namespace moeq::cpu
