#include "cpu/features.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace moeq::cpu {

#if defined(__x86_64__)

Features detect_features() {
    struct Leaf {
        unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
        Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
    };
    const Leaf basic(1, 0), extended(7, 0), more(7, 1);
    constexpr unsigned kAmxBf16TileInt8 = 1U << 22 | 1U << 24 | 1U << 25;

    // The builtins also check that the system saves the registers. Not every compiler's have names for the rest.
    __builtin_cpu_init();
    Features has;
    has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (basic.ecx & bit_F16C) != 0;
    has.avx_vnni = has.avx2 && extended.eax >= 1 && (more.eax & bit_AVXVNNI) != 0;
    has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
    has.avx512_bf16 = has.avx512_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
    has.amx = has.avx512_bf16 && (extended.edx & kAmxBf16TileInt8) == kAmxBf16TileInt8;
    if (__builtin_cpu_is("intel"))
        has.core = (extended.edx & bit_AVX512FP16) != 0 ? Core::sapphire_rapids : Core::intel;
    if (__builtin_cpu_is("amdfam19h")) has.core = Core::zen_3_or_4;
    const unsigned family = (basic.eax >> 8 & 0xF) + (basic.eax >> 20 & 0xFF);
    if (__builtin_cpu_is("amd") && family == 0x1A) has.core = Core::zen_5;
    return has;
}

#elif defined(__aarch64__) && defined(__linux__)

Features detect_features() {
    const bool dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    return {.dot = dot, .i8mm = dot && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0};
}

#elif defined(__aarch64__) && defined(__APPLE__)

Features detect_features() {
    const auto has = [](const char* name) {
        int value = 0;
        size_t size = sizeof value;
        return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
    };
    const bool dot = has("hw.optional.arm.FEAT_DotProd");
    return {.dot = dot, .i8mm = dot && has("hw.optional.arm.FEAT_I8MM")};
}

#else

Features detect_features() { return {}; }

#endif

bool request_tiles() {
#if defined(__x86_64__) && defined(__linux__)
    // ARCH_REQ_XCOMP_PERM for XFEATURE_XTILEDATA, which headers before Linux 5.16 lack. Those kernels refuse, as do
    // later ones if a thread's signal stack has no room for the tiles.
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

}  // namespace moeq::cpu
