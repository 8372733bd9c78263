"""An expert in the layout of SGLang's buffers for a GPU's prefill."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import moeq
from moeq._arrays import BFLOAT16
from moeq._weights import E8M0

# For each format: bits for a weight, and the type of the scales there.
LAYOUTS: dict[str, tuple[int, Any]] = {
    "bf16": (16, None),
    "fp8_block": (8, np.float32),
    "fp8_channel": (8, np.float32),
    "mxfp8": (8, E8M0),
    "mxfp4_hf": (4, BFLOAT16),
    "int4": (4, BFLOAT16),
}


def _memory(address: int, size: int) -> NDArray[np.uint8]:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def write_expert(experts: moeq.Experts, expert: int, format: str, ranks: Sequence[Sequence[int]]) -> None:
    """Each rank has the addresses of w13, its scales, w2 and its scales."""
    bits, scale_type = LAYOUTS[format]
    size = experts.hidden_size * experts.intermediate_size * bits // 8 // len(ranks)
    buffers = [moeq.ExportBuffers(_memory(w13, 2 * size), _memory(w2, size)) for w13, _, w2, _ in ranks]
    parts = experts.export(expert, out=buffers)
    if scale_type is None:
        return
    for (gate, up, down), (_, w13_scales, _, w2_scales) in zip(parts, ranks, strict=True):
        for address, matrices in ((w13_scales, (gate, up)), (w2_scales, (down,))):
            scales = np.concatenate([np.ravel(matrix.scales) for matrix in matrices])  # type: ignore[arg-type, union-attr]
            _memory(address, scales.size * np.dtype(scale_type).itemsize).view(scale_type)[:] = scales.astype(
                np.float32
            )
