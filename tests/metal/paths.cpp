// The suites that run on every CPU path run here on Metal.

#include "cpp/helpers.hpp"

namespace moeq::test {

std::vector<std::string> paths() { return {"metal"}; }

Context OnEveryPath::context(int threads) { return Context::shared({.threads = threads, .device = "metal"}); }

std::vector<Options> OnEveryPath::every_setting(int threads) {
    return {{context(threads), Precision::automatic, Kernel::gemm},
            {context(threads), Precision::automatic, Kernel::matvec},
            {context(threads), Precision::f32}};
}

}  // namespace moeq::test
