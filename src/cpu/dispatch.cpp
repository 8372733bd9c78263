#include "cpu/dispatch.hpp"

#include <cstdlib>
#include <utility>

#include "support/names.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace moeq::cpu {
namespace {

struct BuiltPath : Path {
    bool runnable;
};

std::vector<BuiltPath> detect() {
    std::vector<BuiltPath> paths;
#ifdef __x86_64__
    // The builtins also check that the system saves the registers. Clang's have no name for F16C.
    __builtin_cpu_init();
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool bf16 = vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
    paths = {
        {{"avx512_bf16", &kAvx512Common, {&kAvx512VnniInt8, &kAvx512Bf16, &kAvx512Float}}, bf16},
        {{"avx512_vnni", &kAvx512Common, {&kAvx512VnniInt8, nullptr, &kAvx512Float}}, vnni},
        {{"avx512_gather", &kAvx512Common, {&kAvx512GatherInt8, nullptr, &kAvx512Float}}, vnni},
        {{"avx512", &kAvx512Common, {&kAvx512Int8, nullptr, &kAvx512Float}}, avx512},
        {{"avx2", &kAvx2Common, {&kAvx2Int8, nullptr, &kAvx2Float}}, avx2},
    };
    // FP16 marks Sapphire Rapids and later: they gather quickly, and multiply bf16 at half their rate for f32.
    const bool fp16 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & bit_AVX512FP16) != 0;
    if (fp16 && __builtin_cpu_is("intel")) std::swap(paths[0], paths[2]);
#endif
    paths.push_back({{"portable", &kPortableCommon, {&kPortableInt8, nullptr, &kPortableFloat}}, true});
    return paths;
}

const std::vector<BuiltPath>& built_paths() {
    static const std::vector<BuiltPath> paths = detect();
    return paths;
}

}  // namespace

std::vector<const Path*> runnable_paths() {
    std::vector<const Path*> paths;
    for (const BuiltPath& built : built_paths()) {
        if (built.runnable) paths.push_back(&built);
    }
    return paths;
}

Tuning tuning() {
#ifdef __x86_64__
    if (__builtin_cpu_is("intel")) return {.prefetch = {.two_streams = true}, .cheap_stream_tokens = 12};
    if (__builtin_cpu_is("amdfam19h"))
        return {.prefetch = {.second_level_only = true}, .cheap_stream_tokens = INT32_MAX};
#endif
    return {.prefetch = {}, .cheap_stream_tokens = INT32_MAX};
}

const Path& choose_path(std::string_view name) {
    const char* source = "isa";
    if (const char* forced = std::getenv("MOEQ_ISA"); name.empty() && forced != nullptr) {
        name = forced;
        source = "MOEQ_ISA";
    }
    if (name.empty()) return *runnable_paths().front();
    const BuiltPath& built = find_named(built_paths(), name, source);
    if (!built.runnable) fail(Status::unsupported, source, " is ", built.name, ", which this CPU cannot run");
    return built;
}

}  // namespace moeq::cpu
