"""What `import kt_kernel` finds under `python -m moeq.kt`."""

from moeq.kt import KTMoEWrapper, generate_gpu_experts_masks

__all__ = ["KTMoEWrapper", "generate_gpu_experts_masks"]
