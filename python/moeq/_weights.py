"""Weights in their checkpoint layout, and packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from moeq import _arrays, _core
from moeq._arrays import Array
from moeq._context import Context, core_context, integer, text

_ELEMENT_TYPES = {**_arrays.FLOATS, "fp8_block": np.dtype(ml_dtypes.float8_e4m3fn)}


def _sizes(value: Any, name: str, lengths: tuple[int, ...], spelled: str) -> tuple[int, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, Sequence) or len(value) not in lengths:
        raise ValueError(f"{name} must be {spelled}, not {value!r}")
    return tuple(integer(size, name, 64) for size in value)


def _elements(data: Any, format: str) -> NDArray[Any]:
    if isinstance(data, bytes | bytearray | memoryview):
        return np.frombuffer(data, np.uint8)
    array = _arrays.to_numpy(data, "data")
    allowed = [np.dtype(np.uint8), *([_ELEMENT_TYPES[format]] if format in _ELEMENT_TYPES else [])]
    if array.dtype not in allowed:
        raise ValueError(f"data for {format} must hold {' or '.join(map(str, allowed))}, not {array.dtype}")
    return array


def _buffers(data: Any, format: str, shape: tuple[int, int, int], strided: bool) -> list[NDArray[np.uint8]]:
    """One buffer, or one for each expert: a list of them, or a slice of a fused tensor."""
    arrays = [_elements(one, format) for one in (data if isinstance(data, list | tuple) else [data])]
    experts, rows, _ = shape
    for array in [] if strided else arrays:
        # Transposed weights have the right number of bytes too. The last axis must be an expert, a row or a block.
        leading = array.shape[:-1]
        by_blocks = array.shape[-1:] == (_core.block_bytes(format),) and (
            len(leading) == 1 or leading[-2:-1] == (rows,)
        )
        if leading not in ((), (experts,), (experts * rows,)) and leading[-1] != rows and not by_blocks:
            raise ValueError(f"data has shape {array.shape}, and shape {shape} needs {rows} rows: is it transposed?")
    if len(arrays) == 1 and arrays[0].ndim > 1 and len(arrays[0]) == experts and not arrays[0].flags.c_contiguous:
        arrays = list(arrays[0])
    return [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]


class Weights:
    """A view of weights in their checkpoint layout.

    `data` holds the bytes (or, for a float format, the elements), or is a list with a buffer for each expert.
    `shape` is (rows, cols) or (experts, rows, cols). `expert_stride` is in bytes. For "fp8_block", `scales` has a
    value for each `block` of rows and columns, by default 128 x 128.
    """

    def __init__(
        self,
        data: Array | Sequence[Array],
        format: str,
        shape: Sequence[int],
        *,
        scales: Array | None = None,
        block: Sequence[int] | None = None,
        expert_stride: int | None = None,
        zero_points: Array | None = None,
        group_index: Array | None = None,
    ) -> None:
        self._shape = _sizes(shape, "shape", (2, 3), "(rows, cols) or (experts, rows, cols)")
        experts, rows, cols = (1, *self._shape)[-3:]
        block_rows, block_cols = (0, 0) if block is None else _sizes(block, "block", (2,), "(rows, cols)")
        format = _core.format_name(text(format, "format"))
        self._scales = _arrays.parameter(scales, "scales")
        self._core = _core.Weights.make(
            format,
            (experts, rows, cols),
            _buffers(data, format, (experts, rows, cols), expert_stride is not None),
            0 if expert_stride is None else integer(expert_stride, "expert_stride", 64),
            self._scales,
            (block_rows, block_cols),
            None if zero_points is None else np.frombuffer(_arrays.to_numpy(zero_points, "zero_points").tobytes(), "B"),
            None if group_index is None else np.array(_arrays.integers(group_index, "group_index"), np.int32),
        )
        if self._scales is not None:
            self._scales = self._shaped(self._scales)

    def _shaped(self, scales: NDArray[np.float32]) -> NDArray[np.float32]:
        """The count is right by now, but transposed scales would have it too."""
        wanted = self._core.scale_shape[-len(self._shape) :]
        if scales.ndim > 1 and scales.squeeze().shape != tuple(size for size in wanted if size != 1):
            raise ValueError(f"scales has shape {scales.shape}, and must have {wanted}")
        return scales.reshape(wanted)

    @classmethod
    def _wrap(cls, core: _core.Weights, *, dense: bool = False) -> Weights:
        weights = cls.__new__(cls)
        weights._core, weights._shape, weights._scales = core, core.shape[dense:], None
        return weights

    @property
    def format(self) -> str:
        return self._core.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def data(self) -> NDArray[np.uint8]:
        """The bytes, [..., rows, bytes in a row], read-only. A copy if each expert has a buffer of its own."""
        buffers = self._core.buffers()
        whole = buffers[0] if len(buffers) == 1 else np.concatenate(buffers)
        whole.flags.writeable = False
        return whole if len(self._shape) == 3 else whole[0]

    @property
    def scales(self) -> NDArray[np.float32] | None:
        return self._scales

    def dequantize(self) -> NDArray[np.float32]:
        values = np.empty(self._shape, np.float32)
        self._core.dequantize(values)
        return values

    def pack(self, context: Context | None = None) -> PackedWeights:
        """A copy in the kernels' layout, which needs no source and which operators share."""
        return PackedWeights(self, context)

    def __repr__(self) -> str:
        return f"<moeq.Weights {self.format} {self.shape}>"


class PackedWeights:
    """What `Weights.pack` returns."""

    def __init__(self, weights: Weights, context: Context | None = None) -> None:
        if not isinstance(weights, Weights):
            raise ValueError(f"weights must be moeq.Weights, not {type(weights).__name__}")
        self._core = weights._core.pack(core_context({"context": context}))
        self._format, self._shape, self._row_bytes = weights.format, weights.shape, weights._core.row_bytes

    @property
    def format(self) -> str:
        return self._format

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return self._core.nbytes

    def unpack(self, expert: int = 0) -> NDArray[np.uint8]:
        """One expert's original bytes, [rows, bytes in a row]."""
        data = np.empty((self._shape[-2], self._row_bytes), np.uint8)
        self._core.unpack(integer(expert, "expert", 64), data)
        return data

    def __repr__(self) -> str:
        return f"<moeq.PackedWeights {self.format} {self.shape}>"


Operand = Weights | PackedWeights


def core_operand(operand: Operand, name: str) -> _core.Weights | _core.PackedWeights:
    if not isinstance(operand, Weights | PackedWeights):
        raise ValueError(f"{name} must be moeq.Weights or moeq.PackedWeights, not {type(operand).__name__}")
    return operand._core
