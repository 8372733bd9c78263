// The suites that run on every CPU path run here on every kind of GPU.

#include "cuda/helpers.hpp"

namespace moeq::test {

std::vector<std::string> paths() { return gpu_kinds(); }

Context OnEveryPath::context(int threads) {
    static std::map<std::pair<std::string, int>, Context> contexts;  // a GPU takes a while to open
    select_gpu(GetParam());
    return contexts.try_emplace({GetParam(), threads}, ContextOptions{.threads = threads, .device = "cuda"})
        .first->second;
}

std::vector<Options> OnEveryPath::every_setting(int threads) {
    // Only the GEMM differs between kinds of GPU.
    std::vector<Options> settings = {{context(threads), Precision::automatic, Kernel::gemm}};
    if (GetParam() != gpu_kinds().back()) return settings;
    settings.push_back({context(threads), Precision::int8, Kernel::gemm});
    settings.push_back({context(threads), Precision::int8, Kernel::matvec});
    settings.push_back({context(threads), Precision::f32});
    return settings;
}

}  // namespace moeq::test
