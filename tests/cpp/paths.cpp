#include <cstring>

#include "helpers.hpp"
#include "moe/context.hpp"

namespace moeq::test {

std::vector<std::string> paths() { return isas(); }

Context OnEveryPath::context(int threads) {
    const Context made({.threads = threads, .isa = GetParam()});
    for (ScratchPool* pool : {&made.state().cpu.scratch, &made.state().plans, &made.state().routing}) {
        const int64_t bytes = pool == &made.state().cpu.scratch ? 1 << 20 : 1 << 16;
        uint8_t* memory = nullptr;
        const ScratchPool::Lease lease(*pool, [&](Carver& carver) { memory = carver.take<uint8_t>(bytes); });
        std::memset(memory, 0xFF, bytes);
    }
    return made;
}

std::vector<Options> OnEveryPath::every_setting(int threads) {
    std::vector<Options> settings;
    for (const Precision precision : {Precision::int8, Precision::f32}) {
        // Under qemu-user each kernel runs once. The extensions of neon borrow its f32 kernels.
        if (kCrossBuilt && precision == Precision::f32 && GetParam() != "neon") continue;
        for (const Kernel kernel : {Kernel::automatic, Kernel::matvec, Kernel::gemm}) {
            for (const bool repack : {true, false}) {
                if (kCrossBuilt && repack == (kernel == Kernel::automatic)) continue;
                settings.push_back({context(threads), precision, kernel, false, repack});
            }
        }
    }
    return settings;
}

}  // namespace moeq::test
