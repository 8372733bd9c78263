#pragma once

namespace moeq::cpu {

/// What the processor has and the system lets a process use. Each set includes those that its path builds on.
struct Features {
    bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, avx512_bf16 = false;
    /// Linux must still be asked for it.
    bool amx = false;
    /// Sapphire Rapids and later gather quickly, and multiply bf16 in vectors at half their rate for f32.
    bool prefers_gathers = false;
    bool dot = false, i8mm = false;
};

Features detect_features();

/// Asks for the use of AMX's tile registers, for the whole process.
bool request_tiles();

}  // namespace moeq::cpu
