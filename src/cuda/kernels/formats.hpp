#pragma once

// Instantiates each format's kernels. The files formats_N.cu share the list among them.

#include "cuda/kernels.hpp"
#include "cuda/kernels/gemm.hpp"
#include "cuda/kernels/int8_product.hpp"
#include "cuda/kernels/matvec.hpp"
#include "cuda/kernels/narrow_products.hpp"
#include "formats/list.hpp"

namespace moeq::cuda {

template <class Product>
GemmKernel gemm_of() {
    return {gemm<Product>, Product::kMostWarps};
}

template <class F>
FormatKernels kernels_of() {
    FormatKernels kernels{
        matvec<F>,
        kHasIntegerSums<F>,
        matvec_warps<F>(),
        {gemm_of<Bf16Product<F, 32>>(), gemm_of<Bf16Product<F, 64>>(), gemm_of<Bf16Product<F, 128>>()},
        {},
        {},
        Held::bf16,
        0};
    if constexpr (kHasIntegerSums<F>) kernels.int8_gemm = gemm_of<Int8Product<F>>();
    if constexpr (std::is_same_v<F, format::FP8>) {
        kernels.native_gemm = gemm_of<Fp8Product>();
        kernels.native = Fp8Product::kHeld;
    } else if constexpr (std::is_base_of_v<format::FP4Quant, F>) {
        kernels.native_gemm = gemm_of<Fp4Product<F>>();
        kernels.native = Fp4Product<F>::kHeld;
        kernels.nibble_distance = Fp4Product<F>::kNibbleDistance;
    }
    return kernels;
}

template <class Wanted, class... F>
constexpr int position_in(format::List<F...> /*list*/) {
    int position = 0;
    static_cast<void>(((++position, std::is_same_v<F, Wanted>) || ...));
    return position - 1;
}

template <int Part, class F>
FormatKernels kernels_if_in_part() {
    using Kernels = typename format::KernelsOf<F>::Type;
    if constexpr (position_in<Kernels>(format::All{}) % kFormatParts == Part) return kernels_of<Kernels>();
    return {};
}

template <int Part, class... F>
FormatKernels find_in_part(format::List<F...> /*list*/, int index) {
    const FormatKernels all[] = {kernels_if_in_part<Part, F>()...};
    return all[index];
}

template <int Part>
FormatKernels format_kernels_in_part(int index) {
    return find_in_part<Part>(format::All{}, index);
}

}  // namespace moeq::cuda
