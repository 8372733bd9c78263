#pragma once

// The kernels, as host code finds them.

#include "cuda/jobs.hpp"

namespace moeq::cuda {

template <class Job>
using KernelOf = void (*)(Job);

struct GemmKernel {
    KernelOf<GemmJob> function;
    int most_warps;  ///< That a processor has registers for.
};

struct FormatKernels {
    /// In int8 if `integer_matvec`, and otherwise in f32.
    KernelOf<MatvecJob> matvec;
    bool integer_matvec;
    int matvec_warps;  ///< The most in a block.
    /// For runs of up to 32, 64 and 128 tokens.
    GemmKernel gemms[3];
    /// Null unless `integer_matvec`.
    GemmKernel int8_gemm;
    /// For a format that tensor cores take as it is, with tokens held in this type. Otherwise null.
    GemmKernel native_gemm;
    Held native;
    int nibble_distance;
};

/// The formats are compiled in this many parts, side by side.
inline constexpr int kFormatParts = 4;

/// By the position in format::All. The other parts return nulls.
template <int Part>
FormatKernels format_kernels_in_part(int index);

KernelOf<PlanJob> rank_kernel();
KernelOf<PlanJob> scan_kernel();
KernelOf<ScatterJob> scatter_kernel(Held held);
KernelOf<QuantizeJob> quantize_kernel();
KernelOf<GemmJob> f32_gemm_kernel();
KernelOf<DequantizeJob> dequantize_kernel();
KernelOf<CombineJob> combine_kernel();
KernelOf<RouteJob> route_kernel();
KernelOf<PrepareRoutingJob> prepare_routing_kernel();
KernelOf<MapIdsJob> map_ids_kernel();
KernelOf<SharedRoutingJob> shared_routing_kernel();
KernelOf<MirrorJob> mirror_kernel();
KernelOf<RetileJob> retile_kernel();

}  // namespace moeq::cuda
