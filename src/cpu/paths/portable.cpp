#include "cpu/isa/portable.hpp"

#include "cpu/kernels/make_path.hpp"

namespace moeq::cpu {

constinit const Path kPortablePath = make_path<Portable>();

}  // namespace moeq::cpu
