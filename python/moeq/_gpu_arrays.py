"""Arrays in a GPU's memory. DLPack shows them, and PyTorch and CuPy also allocate them and name their streams."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np

from moeq import _core

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory
_NO_WAIT = -1


def is_on_gpu(value: Any) -> bool:
    return (
        not isinstance(value, np.ndarray) and getattr(value, "__dlpack_device__", lambda: (1, 0))()[0] in _DLPACK_CUDA
    )


def _is(value: Any, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def current_stream(value: Any) -> int | None:
    """The stream that the array's library is putting work on. None if it does not say."""
    if _is(value, "torch", "Tensor"):
        return int(sys.modules["torch"].cuda.current_stream(value.device).cuda_stream)
    if _is(value, "cupy", "ndarray"):
        return int(sys.modules["cupy"].cuda.get_current_stream(value.device.id).ptr)
    return None


def empty_like(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any | None:
    """A new array in the same library and on the same GPU. None if the library cannot be asked."""
    if _is(value, "torch", "Tensor"):
        return value.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
    if _is(value, "cupy", "ndarray"):
        with value.device:
            return sys.modules["cupy"].empty(shape, dtype)
    return None


@dataclass(frozen=True)
class GpuArray:
    """What the package needs to know of one. Strides count elements."""

    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(value: Any, name: str) -> GpuArray:
        # A call is on the library's own stream, or on one that the caller has ordered. Other libraries get the default.
        if _is(value, "torch", "Tensor"):
            with sys.modules["torch"].cuda.device(value.device):  # it exports only from its current GPU
                capsule = value.__dlpack__(stream=_NO_WAIT)
        else:
            capsule = value.__dlpack__(stream=_NO_WAIT if _is(value, "cupy", "ndarray") else None)
        owner, address, shape, strides, dtype = _core.gpu_view(capsule)
        if not dtype:
            raise ValueError(f"{name} is on a GPU, where it must hold f32, f16, bf16, int32 or int64")
        return GpuArray(owner, address, tuple(shape), tuple(strides), np.dtype(getattr(ml_dtypes, dtype, dtype)))

    def as_column(self) -> GpuArray:
        return replace(self, shape=(*self.shape, 1), strides=(*self.strides, 1))

    def matrix(self, name: str) -> _core.GpuMatrix:
        """A row for each index of the leading axes. Nothing is copied, so the rows must be evenly spaced."""
        *leading, cols = self.shape
        axes = [(size, stride) for size, stride in zip(leading, self.strides, strict=False) if size != 1]
        row_stride = axes[-1][1] if axes else cols
        even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(axes))
        if math.prod(self.shape) == 0:
            row_stride = cols
        elif not (even and row_stride >= cols and (cols == 1 or self.strides[-1] == 1)):
            raise ValueError(f"{name} is on a GPU, where its rows must be contiguous and evenly spaced: make a copy")
        return _core.GpuMatrix(self.owner, self.address, self.dtype.name, math.prod(leading), cols, row_stride)
