// The suites that run on every CPU path run here on Metal.

#include <map>

#include "cpp/helpers.hpp"

namespace moeq::test {

std::vector<std::string> paths() { return {"metal"}; }

Context OnEveryPath::context(int threads) {
    static std::map<int, Context> contexts;
    const auto [entry, is_new] = contexts.try_emplace(threads, ContextOptions{.threads = threads, .device = "metal"});
    // Tokens of NaN leave the scratch full of it.
    if (is_new) run(Linear(f32_weights({1, 1, 4096}, {1}), {entry->second}), nans(64 * 4096));
    return entry->second;
}

std::vector<Options> OnEveryPath::every_setting(int threads) {
    return {{context(threads), Precision::automatic, Kernel::gemm},
            {context(threads), Precision::automatic, Kernel::matvec},
            {context(threads), Precision::f32}};
}

}  // namespace moeq::test
