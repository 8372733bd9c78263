#pragma once

#include "formats/floats.hpp"
#include "formats/fp8.hpp"
#include "formats/iq2_xxs.hpp"
#include "formats/k_quants.hpp"
#include "formats/linear_quants.hpp"
#include "formats/mxfp4.hpp"

namespace moeq::format {

template <class... Formats>
struct List {
    static constexpr int kSize = sizeof...(Formats);
};

/// The one list. The registry and every path's kernel table are built from it, in this order.
using All = List<F32, F16, BF16, FP8Block, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K, Q6_K, MXFP4, IQ2_XXS>;

}  // namespace moeq::format
