// A processor that has everything.

#include "cpu/features.hpp"

namespace moeq::cpu {

Features detect_features() {
    return {.avx2 = true, .avx_vnni = true, .avx512 = true, .avx512_vnni = true, .avx512_bf16 = true, .amx = true};
}

bool request_tiles() { return true; }

}  // namespace moeq::cpu
