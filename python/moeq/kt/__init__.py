"""The calling convention of ktransformers' kt-kernel, as SGLang uses it, on moeq's kernels."""

from moeq.kt._wrapper import KTMoEWrapper, generate_gpu_experts_masks

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks"]
