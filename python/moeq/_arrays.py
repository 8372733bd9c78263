"""Between the caller's arrays, of any library and shape, and the NumPy matrices that `_core` takes."""

import math
import sys
from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from moeq import _core, _gpu_arrays
from moeq._gpu_arrays import GpuArray, is_on_gpu

Array = Any
"""A NumPy array, or an array of any library that speaks DLPack."""

View = NDArray[Any] | GpuArray
Matrix = NDArray[Any] | _core.GpuMatrix

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS: dict[str, np.dtype[Any]] = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": BFLOAT16}
INTEGERS = (np.dtype(np.int32), np.dtype(np.int64))


def _check_exportable(value: Array, name: str) -> None:
    if getattr(value, "requires_grad", False):
        raise ValueError(f"{name} requires gradients, which moeq does not compute: detach it")
    if getattr(value, "is_neg", bool)():
        raise ValueError(f"{name} has a pending negation, which DLPack drops: call resolve_neg()")


def _on_gpu(value: Array, name: str, allowed: Collection[np.dtype[Any]]) -> GpuArray:
    _check_exportable(value, name)
    array = GpuArray.of(value, name)
    if array.dtype not in allowed:
        raise ValueError(f"{name} holds {array.dtype}, and must hold {' or '.join(map(str, allowed))}")
    return array


def to_numpy(value: Array, name: str, *, writable: bool = False) -> NDArray[Any]:
    """A view of an array, or an array made from nested lists."""
    if isinstance(value, np.ndarray):
        if writable and not value.flags.writeable:
            raise ValueError(f"{name} is read-only")
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        if writable:
            raise ValueError(f"{name} must be an array, not {type(value).__name__}")
        try:
            return np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
    _check_exportable(value, name)
    try:
        array, dtype = (_core.writable_view if writable else _core.view)(value)
    except TypeError:
        raise ValueError(f"{name} must be {'a writable' if writable else 'an'} array in CPU memory") from None
    return array.view(getattr(ml_dtypes, dtype)) if dtype else array


def floats(value: Array, name: str) -> NDArray[Any]:
    """f32, f16 or bf16 as they are; other floats, and lists of numbers, as f32."""
    array = to_numpy(value, name)
    if array.dtype in FLOATS.values():
        return array
    if array.dtype.kind != "f" and not (isinstance(value, list | tuple) and array.dtype.kind in "iu"):
        raise ValueError(f"{name} must hold floats, not {array.dtype}")
    return array.astype(np.float32)


def integers(value: Array, name: str) -> NDArray[Any]:
    array = to_numpy(value, name)
    if array.dtype in INTEGERS:
        return array
    if array.dtype.kind not in "iu" or not np.can_cast(array.dtype, np.int64):
        raise ValueError(f"{name} must hold int32 or int64, not {array.dtype}")
    return array.astype(np.int64)


def float_argument(value: Array, name: str) -> View:
    """For a call, whose arguments may be on a GPU."""
    return _on_gpu(value, name, FLOATS.values()) if is_on_gpu(value) else floats(value, name)


def integer_argument(value: Array, name: str) -> View:
    return _on_gpu(value, name, INTEGERS) if is_on_gpu(value) else integers(value, name)


def parameter(value: Array | None, name: str, shape: tuple[int, ...] | None = None) -> NDArray[np.float32] | None:
    """Contiguous f32, for biases and scales."""
    if value is None:
        return None
    array = floats(value, name)
    if array.size == 0 or (shape is not None and array.shape != shape):
        raise ValueError(f"{name} has shape {array.shape}" + (f", and must have {shape}" if shape else ""))
    return np.ascontiguousarray(array, np.float32)


def mask_argument(mask: Array | None, experts: int) -> NDArray[np.uint8] | None:
    if mask is None:
        return None
    array = to_numpy(mask, "mask")
    if array.dtype not in (np.bool_, np.uint8) or array.shape != (experts,):
        raise ValueError(f"mask holds {array.dtype} in shape {array.shape}, and must hold {experts} booleans")
    return np.ascontiguousarray(array).view(np.uint8)


def matrix(array: NDArray[Any], name: str) -> NDArray[Any]:
    """A row for each index of the leading axes. It is a copy only if the layout needs one."""
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension")
    rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    row_stride, col_stride = rows.strides
    spaced = col_stride == rows.itemsize and row_stride >= rows.shape[1] * col_stride and row_stride % col_stride == 0
    if not (spaced or rows.flags.c_contiguous):
        rows = np.ascontiguousarray(rows)
    return rows.view(np.uint16) if rows.dtype == BFLOAT16 else rows


def matrix_argument(array: View, name: str) -> Matrix:
    if isinstance(array, GpuArray) and not array.shape:
        raise ValueError(f"{name} must have at least one dimension")
    return array.matrix(name) if isinstance(array, GpuArray) else matrix(array, name)


def float_dtype(dtype: Any, name: str) -> np.dtype[Any]:
    """From "bf16", "bfloat16", a NumPy type, or another library's."""
    spelled = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    for short, known in FLOATS.items():
        if spelled in (short, known.name):
            return known
    raise ValueError(f"{name} must be f32, f16 or bf16, not {dtype!r}")


def to_library(array: NDArray[Any], like: Array) -> Array:
    """The same memory, in the library that `like` is from."""
    if isinstance(like, np.ndarray) or not hasattr(like, "__dlpack__"):
        return array
    libraries = [like.__array_namespace__()] if hasattr(like, "__array_namespace__") else []
    libraries += [sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(like).__mro__]
    for library in libraries:
        if hasattr(library, "from_dlpack"):
            exported = _core.export_bfloat16(array.view(np.uint16)) if array.dtype == BFLOAT16 else array
            return library.from_dlpack(exported)
    return array


class Result:
    """Where a call writes: the caller's `out`, or a new array in the library of `like`."""

    def __init__(
        self, like: Array, out: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any], out_dtype: Any = None
    ) -> None:
        if out_dtype is not None:
            dtype = float_dtype(out_dtype, "out_dtype")
        if out is None and is_on_gpu(like):
            out = _gpu_arrays.empty_like(like, shape, dtype)
        self._like, self._out = like, out
        self._array: View
        if is_on_gpu(out):
            self._array = _on_gpu(out, "out", (*FLOATS.values(), *INTEGERS))
        else:
            self._array = np.empty(shape, dtype) if out is None else to_numpy(out, "out", writable=True)
        self.matrix = matrix_argument(self._array, "out")
        if out is None:
            return
        allowed = INTEGERS if dtype in INTEGERS else tuple(FLOATS.values()) if out_dtype is None else (dtype,)
        if self._array.dtype not in allowed:
            raise ValueError(f"out holds {self._array.dtype}, and must hold {' or '.join(map(str, allowed))}")
        if self._array.shape != shape:
            raise ValueError(f"out has shape {self._array.shape}, and must have {shape}")
        if isinstance(self._array, GpuArray) or isinstance(self.matrix, _core.GpuMatrix):
            return
        if self._array.size and not np.may_share_memory(self.matrix, self._array):
            raise ValueError("out must have contiguous rows that are evenly spaced")

    def deliver(self) -> Array:
        return (
            to_library(self._array, self._like)
            if self._out is None and isinstance(self._array, np.ndarray)
            else self._out
        )


def several(out: Any, count: int) -> list[Array | None]:
    """The `out` of a call that returns several arrays."""
    if out is None:
        return [None] * count
    if not isinstance(out, list | tuple) or len(out) != count:
        raise ValueError(f"out must be a tuple of {count} arrays")
    return list(out)
