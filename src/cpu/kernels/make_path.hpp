#pragma once

// Instantiates every kernel for one instruction set.

#include "cpu/kernels/ceilings.hpp"
#include "cpu/kernels/float_product.hpp"
#include "cpu/kernels/int8_product.hpp"
#include "cpu/kernels/panel_product.hpp"
#include "cpu/kernels/row_product.hpp"
#include "cpu/kernels/token_rows.hpp"
#include "formats/list.hpp"

namespace moeq::cpu {

template <class Isa, class Product, class F>
constexpr ProductKernel product_kernel() {
    using Kernel = PanelKernel<Isa, Product, F>;
    return {Kernel::multiply, nullptr, Kernel::kStreamTokens};
}

template <class Isa, class F>
constexpr FormatKernels format_kernels() {
    FormatKernels kernels{pack_panel<Isa, F>, {}};
    if constexpr (F::kInteger) kernels.products[kInt8] = product_kernel<Isa, Int8Product<Isa>, F>();
    kernels.products[kFloat] = product_kernel<Isa, FloatProduct<Isa>, F>();
    if constexpr (!F::kInteger) kernels.products[kFloat].multiply_rows = RowKernel<Isa, F>::multiply;
    return kernels;
}

template <class Isa, class List>
struct FormatTable;

template <class Isa, class... F>
struct FormatTable<Isa, format::List<F...>> {
    static constexpr FormatKernels kEntries[] = {format_kernels<Isa, F>()...};
};

template <class Isa>
constexpr Path make_path() {
    using Rows = TokenRows<Isa>;
    return {
        .name = Isa::kName,
        .formats = FormatTable<Isa, format::All>::kEntries,
        .arithmetics = {{Rows::template prepare<kInt8>, Rows::template activate<kInt8>, Ceilings<Isa>::spin_int8},
                        {Rows::template prepare<kFloat>, Rows::template activate<kFloat>, Ceilings<Isa>::spin_float}},
        .combine = Rows::combine,
        .store = Rows::store_row,
        .read = Ceilings<Isa>::read,
    };
}

}  // namespace moeq::cpu
