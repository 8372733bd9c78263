#pragma once

#include <string>

namespace moeq::cuda {

/// What kernels use from sm_90 on. Without one, products step down to kernels that do not need it.
struct Features {
    bool wgmma = true;
    bool bulk_copies = true;
    bool dependent_launch = true;

    /// All but those that MOEQ_CUDA_WITHOUT names.
    static Features allowed();
    /// The names of the others, as that variable takes them.
    std::string missing() const;
};

}  // namespace moeq::cuda
