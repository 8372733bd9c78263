#pragma once

namespace moeq::cpu {

/// The microarchitectures that are tuned apart.
enum class Core { other, zen_3_or_4, zen_5, intel, sapphire_rapids, arm };

/// What the processor has and the system lets a process use. Each set includes those that its path builds on.
struct Features {
    bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false, avx512_bf16 = false;
    /// Linux must still be asked for it.
    bool amx = false;
#ifdef __aarch64__
    Core core = Core::arm;
#else
    Core core = Core::other;
#endif
    bool dot = false, i8mm = false;
};

Features detect_features();

/// Asks for the use of AMX's tile registers, for the whole process.
bool request_tiles();

}  // namespace moeq::cpu
