"""Weights in their checkpoint layout, and packed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from moeq import _arrays, _core
from moeq._arrays import Array, Result
from moeq._context import Context, core_context, integer, stream_handle, text

E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
SCALE_TYPES: list[np.dtype[Any]] = [*_arrays.FLOATS.values(), E8M0, E4M3]  # as C++ numbers them
_ELEMENT_TYPES = {
    **_arrays.FLOATS,
    **dict.fromkeys(["f8_e4m3", "fp8_block", "fp8_channel", "mxfp8"], E4M3),
    **dict.fromkeys(["mxfp4_hf", "nvfp4_hf", "int8"], np.dtype(np.int8)),
    **dict.fromkeys(["int4", "uint5", "uint6", "uint8"], np.dtype(np.int32)),
}
_IN_GROUPS = ("int4", "int8", "uint5", "uint6", "uint8")
_SCALED_BY_EXPERT = ("nvfp4", "f8_e4m3")


def sizes(value: Any, name: str, lengths: tuple[int, ...], spelled: str) -> tuple[int, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, Sequence) or len(value) not in lengths:
        raise ValueError(f"{name} must be {spelled}, not {value!r}")
    return tuple(integer(size, name, 64) for size in value)


def block_shape(block: Sequence[int] | None) -> tuple[int, int]:
    rows, cols = (0, 0) if block is None else sizes(block, "block", (2,), "(rows, cols)")
    return rows, cols


def _scales(scales: Array, format: str) -> NDArray[Any]:
    """Contiguous, in one of SCALE_TYPES. Plain bytes are the format's one-byte type."""
    array = _arrays.to_numpy(scales, "scales")
    if array.dtype == np.uint8 and format not in _IN_GROUPS:
        array = array.view(E4M3 if format == "nvfp4_hf" else E8M0)
    return np.ascontiguousarray(array if array.dtype in SCALE_TYPES else _arrays.floats(scales, "scales"))


def small_integers(value: Array | None, name: str, dtype: type[np.integer[Any]]) -> NDArray[Any] | None:
    if value is None:
        return None
    array = _arrays.integers(value, name)
    narrow = np.ascontiguousarray(array, dtype)
    if array.size == 0 or not np.array_equal(narrow.ravel(), array.ravel()):
        raise ValueError(f"{name} is empty, or has values that {np.dtype(dtype)} cannot hold")
    return narrow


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
    `shape` is (rows, cols) or (experts, rows, cols). `expert_stride` is in bytes. `layout` is "rows", "columns" for
    transposed floats or GPTQ's words, or "awq".

    `scales` is for formats that store them apart, [..., ceil(rows / block[0]), ceil(cols / block[1])] in any layout.
    `block` is (128, 128) for "fp8_block" and (1, the group size) for integers, where it follows from 2-D scales.
    `expert_scales`, [experts], multiplies each matrix; for "nvfp4" and "f8_e4m3", `scales` means the same.
    "int4", "uint5", "uint6" and "uint8" also take `zero_points` or `biases`, shaped like `scales`, and "int4" a
    `group_index`, [cols] or [experts, cols]. `input_scales`, likewise, multiplies each input before it is rounded.
    After that, each run of `hadamard_block` inputs is rotated.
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
        expert_scales: Array | None = None,
        layout: str = "rows",
        input_scales: Array | None = None,
        biases: Array | None = None,
        hadamard_block: int = 0,
    ) -> None:
        self._shape = sizes(shape, "shape", (2, 3), "(rows, cols) or (experts, rows, cols)")
        experts, rows, cols = (1, *self._shape)[-3:]
        format = _core.format_name(text(format, "format"))
        if format in _SCALED_BY_EXPERT and expert_scales is None:
            scales, expert_scales = None, scales
        side = None if scales is None else _scales(scales, format)
        if format in _IN_GROUPS and block is None and side is not None and side.ndim > 1 and side.size:
            by_row = format == "int8" and side.size == experts * rows
            block = (1, cols // side.shape[-1]) if cols % side.shape[-1] == 0 and not by_row else None
        offsets = None if biases is None else _scales(biases, format)
        if offsets is not None and (side is None or offsets.dtype != side.dtype):
            raise ValueError("biases must come with scales, and have their type")
        zeros = small_integers(zero_points, "zero_points", np.uint8)
        as_given = expert_stride is not None or text(layout, "layout").lower() != "rows"
        self._core = _core.Weights.make(
            format,
            (experts, rows, cols),
            _buffers(data, format, (experts, rows, cols), as_given),
            0 if expert_stride is None else integer(expert_stride, "expert_stride", 64),
            text(layout, "layout"),
            None if side is None else side.reshape(-1).view(np.uint8),
            0 if side is None else SCALE_TYPES.index(side.dtype),
            block_shape(block),
            _arrays.parameter(expert_scales, "expert_scales"),
            zeros,
            small_integers(group_index, "group_index", np.int32),
            _arrays.parameter(input_scales, "input_scales"),
            None if offsets is None else offsets.reshape(-1).view(np.uint8),
            integer(hadamard_block, "hadamard_block", 64),
        )
        # The counts are right by now, but transposed arrays would have them too.
        for name, array in (("scales", side), ("zero_points", zeros), ("biases", offsets)):
            if array is not None and array.ndim > 1:
                wanted = self._scale_shape()
                if array.squeeze().shape != tuple(size for size in wanted if size != 1):
                    raise ValueError(f"{name} has shape {array.shape}, and must have {wanted}")

    def _scale_shape(self) -> tuple[int, ...]:
        return self._core.scale_shape[-len(self._shape) :]

    @classmethod
    def _wrap(cls, core: _core.Weights, *, dense: bool = False) -> Weights:
        weights = cls.__new__(cls)
        weights._core, weights._shape = core, core.shape[dense:]
        return weights

    @property
    def format(self) -> str:
        return self._core.format

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def data(self) -> NDArray[np.uint8]:
        """The bytes, [..., rows, bytes in a row], read-only. A copy unless they are one buffer of rows."""
        whole = self._core.view_rows()
        if whole is None:
            whole = np.empty((*self._core.shape[:2], self._core.row_bytes), np.uint8)
            for expert, rows in enumerate(whole):
                self._core.copy_rows(expert, rows)
        whole.flags.writeable = False
        return whole if len(self._shape) == 3 else whole[0]

    @property
    def scales(self) -> NDArray[Any] | None:
        """A copy, in the type that they are stored in."""
        if not _core.has_block_scales(self.format):
            return self.expert_scales if self.format in _SCALED_BY_EXPERT else None
        scales = np.empty(self._scale_shape(), SCALE_TYPES[self._core.scale_type])
        self._core.copy_scales(scales.view(np.uint8))
        return scales

    @property
    def block(self) -> tuple[int, int] | None:
        return self._core.block if _core.has_block_scales(self.format) else None

    @property
    def expert_scales(self) -> NDArray[np.float32] | None:
        return self._core.expert_scales()

    @property
    def zero_points(self) -> NDArray[np.uint8] | None:
        zeros = self._core.zero_points()
        return None if zeros is None else zeros.reshape(self._scale_shape())

    @property
    def biases(self) -> NDArray[Any] | None:
        stored = self._core.biases()
        return stored.view(SCALE_TYPES[self._core.scale_type]).reshape(self._scale_shape()) if stored.size else None

    @property
    def hadamard_block(self) -> int:
        return self._core.hadamard_block

    @property
    def group_index(self) -> NDArray[np.int32] | None:
        """[1 or experts, cols]"""
        index = self._core.group_index()
        return None if index is None else index.reshape(-1, self._shape[-1])

    @property
    def input_scales(self) -> NDArray[np.float32] | None:
        """[1 or experts, cols]"""
        factors = self._core.input_scales()
        return None if factors is None else factors.reshape(-1, self._shape[-1])

    def dequantize(self) -> NDArray[np.float32]:
        values = np.empty(self._shape, np.float32)
        self._core.dequantize(values)
        return values

    def select(self, experts: Array) -> Weights:
        """A view of these experts, in this order."""
        chosen = small_integers(experts, "experts", np.int32)
        if chosen is None or chosen.ndim != 1:
            raise ValueError("experts must be a list of ids")
        return Weights._wrap(self._core.select(chosen))

    def pack(self, context: Context | None = None, *, widen: bool = False) -> PackedWeights:
        """A copy in the kernels' layout, which needs no source and which operators share.

        It is on the context's GPU, if that has one and no budget. `widen` lets IQ1, IQ2 and IQ3 take 22 to 55% more
        memory, where the CPU is then much faster.
        """
        return PackedWeights(self, context, widen=widen)

    def __repr__(self) -> str:
        return f"<moeq.Weights {self.format} {self.shape}>"


class PackedWeights:
    """What `Weights.pack` returns."""

    def __init__(self, weights: Weights, context: Context | None = None, *, widen: bool = False) -> None:
        if not isinstance(weights, Weights):
            raise ValueError(f"weights must be moeq.Weights, not {type(weights).__name__}")
        where = core_context({"context": context})
        self._hold(weights._core.pack(where, bool(widen)), weights, where.device)

    @classmethod
    def _wrap(cls, core: _core.PackedWeights, source: Weights, device: str) -> PackedWeights:
        packed = cls.__new__(cls)
        packed._hold(core, source, device)
        return packed

    def _hold(self, core: _core.PackedWeights, weights: Weights, device: str) -> None:
        self._core, self._device = core, device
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

    def dequantize(
        self, expert: int = 0, *, out: Array | None = None, out_dtype: Any = None, stream: Any = None
    ) -> Array:
        """For weights on a GPU: one expert's values, [rows, cols], decoded there. Without `out` they come to NumPy."""
        values = Result(None, out, self._shape[-2:], np.dtype(np.float32), out_dtype)
        self._core.dequantize(integer(expert, "expert", 64), values.matrix, stream_handle(self._device, stream, out))
        return values.deliver()

    def __repr__(self) -> str:
        return f"<moeq.PackedWeights {self.format} {self.shape}>"


Operand = Weights | PackedWeights


def core_operand(operand: Operand, name: str) -> _core.Weights | _core.PackedWeights:
    if not isinstance(operand, Weights | PackedWeights):
        raise ValueError(f"{name} must be moeq.Weights or moeq.PackedWeights, not {type(operand).__name__}")
    return operand._core
