#pragma once

#include "formats/bit_runs.hpp"
#include "formats/codebook_quants.hpp"
#include "formats/floats.hpp"
#include "formats/fp4.hpp"
#include "formats/fp8.hpp"
#include "formats/int4.hpp"
#include "formats/int8.hpp"
#include "formats/iq4.hpp"
#include "formats/k_quants.hpp"
#include "formats/linear_quants.hpp"
#include "formats/ternary.hpp"
#include "formats/widened.hpp"

namespace moeq::format {

template <class... Formats>
struct List {
    static constexpr int kSize = sizeof...(Formats);
    template <class... More>
    using With = List<Formats..., More...>;
};

/// The one list. The registry, every path's kernel table and the table in the docs are built from it, in this order.
/// Variants that are not kListed come last.
using All = List<F32, F16, BF16, FP8, FP8Block, FP8Channel, MXFP8,                      //
                 Q8_0, Q8_1, Q8_K, Q5_0, Q5_1, Q4_0, Q4_1, Q2_0, Q1_0,                  //
                 Q6_K, Q5_K, Q4_K, Q3_K, Q2_K, TQ2_0, TQ1_0,                            //
                 IQ4_NL, IQ4_XS, IQ3_S, IQ3_XXS, IQ2_S, IQ2_XS, IQ2_XXS, IQ1_M, IQ1_S,  //
                 MXFP4, NVFP4, MXFP4_HF, NVFP4_HF, Int4, Int8, UInt5, UInt6, UInt8, Int4WithZeros, Int4ByColumn>;

/// CPUs have kernels for these too.
using AllOnCpu =
    All::With<Widened<IQ3_S, FourBitLevels<kIq3SCodes>>, Widened<IQ3_XXS, FourBitLevels<kIq3XxsCodes>>,
              Widened<IQ2_S, ThreeBitLevels, IQ2_XS>, Widened<IQ2_XS, ThreeBitLevels>, Widened<IQ2_XXS, ThreeBitLevels>,
              Widened<IQ1_M, TwoBitLevels>, Widened<IQ1_S, TwoBitLevels>>;

/// The format whose kernels F uses: its `Kernels`, or itself.
template <class F>
struct KernelsOf {
    using Type = F;
};
template <class F>
    requires requires { typename F::Kernels; }
struct KernelsOf<F> {
    using Type = typename F::Kernels;
};

}  // namespace moeq::format
