"""Quantizers for weights and for activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeq import _core
from moeq._arrays import FLOATS, Array, floats, matrix, parameter
from moeq._context import Context, core_context, text
from moeq._weights import E4M3, SCALE_TYPES, Weights, block_shape

_CODE_TYPES = {**FLOATS, "int8": np.dtype(np.int8), "fp8": E4M3}


def quantize(
    values: Array,
    format: str,
    importance: Array | None = None,
    *,
    block: Sequence[int] | None = None,
    context: Context | None = None,
    threads: int | None = None,
) -> Weights:
    """The weights in `format` with the least squared error from `values`, [rows, cols] or [experts, rows, cols].

    `importance`, [cols] or [experts, cols], weighs each column's error. `block` is as for `Weights`.
    IQ1, IQ2 and IQ3 raise `UnsupportedError`.
    """
    array = floats(values, "values")
    if array.ndim not in (2, 3):
        raise ValueError(f"values has shape {array.shape}, and must be [rows, cols] or [experts, rows, cols]")
    weighing = parameter(importance, "importance")
    if weighing is not None and weighing.shape[-1] != array.shape[-1]:
        raise ValueError(f"importance has shape {weighing.shape}, and values has {array.shape[-1]} columns")
    core = _core.quantize(
        matrix(array, "values"),
        text(format, "format"),
        len(array) if array.ndim == 3 else 1,
        weighing,
        block_shape(block),
        core_context({"context": context, "threads": threads}),
    )
    return Weights._wrap(core, dense=array.ndim == 2)


class Formats(NamedTuple):
    """What a layer's matrices are to be quantized to. None leaves one as it is."""

    gate: str | None
    up: str | None
    down: str | None

    @staticmethod
    def of(format: str | None, down_format: str | None) -> "Formats":
        up, down = (
            None if given is None else _core.format_name(text(given, name))
            for given, name in ((format, "format"), (down_format, "down_format"))
        )
        return Formats(up, up, down or up)

    def check(self, hidden: int, intermediate: int) -> None:
        """So that a model fails before any of its layers is changed."""
        for format, cols, name in ((self.up, hidden, "format"), (self.down, intermediate, "down_format")):
            try:
                if format is not None:
                    quantize(np.zeros((1, cols), np.float32), format, threads=1)
            except ValueError as error:
                raise type(error)(f"{error}; choose another {name}") from None

    def check_source(self, gate: Weights | None, up: Weights, down: Weights) -> None:
        for source, format in zip((gate, up, down), self, strict=True):
            if source is not None and format not in (None, source.format) and source.format not in FLOATS:
                raise ValueError(f"the experts are {source.format} already, and moeq does not requantize to {format}")
        changes = (None if format == one.format else format for one, format in zip((up, up, down), self, strict=True))
        Formats(*changes).check(hidden=up.shape[-1], intermediate=down.shape[-1])


@dataclass(frozen=True)
class QuantizedActivations:
    """values = codes * the `scales` of their block * the `row_scales` of their token. A part not in use is None."""

    codes: NDArray[Any]
    """[..., cols]; for FP4, bytes of two codes with the even column low."""
    scales: NDArray[Any] | None
    """[..., blocks]: f32 for each 32 columns (int8) or 128 (fp8), E8M0 for 32 (mxfp4), or E4M3 for 16 (nvfp4)."""
    sums: NDArray[np.float32] | None
    """[..., blocks], for int8: the sum of each block's values."""
    row_scales: NDArray[np.float32] | None
    """[...], for nvfp4 and f16."""
    values: NDArray[np.float32]


def quantize_activations(
    x: Array, precision: str, *, context: Context | None = None, threads: int | None = None
) -> QuantizedActivations:
    """Round x, [..., cols], as operators do for `precision`: "int8", "fp8", "mxfp4", "nvfp4", "bf16" or "f16"."""
    tokens = floats(x, "x")
    rows = matrix(tokens, "x")
    precision = text(precision, "precision").lower()
    where = core_context({"context": context, "threads": threads})
    # An empty array has no parts to take the shapes from.
    core = _core.quantize_activations(rows if len(rows) else np.zeros((1, rows.shape[1]), np.float32), precision, where)
    if rows.shape[1] == 0:
        raise ValueError("x has no columns")

    def shaped(flat: NDArray[Any] | None, dtype: Any = np.float32) -> Any:
        if flat is None:
            return None
        by_row = flat.view(dtype).reshape(max(len(rows), 1), -1)
        return by_row[: len(rows)].reshape(*tokens.shape[:-1], by_row.shape[1])

    row_scales = shaped(core.row_scales())
    return QuantizedActivations(
        shaped(core.codes(), _CODE_TYPES.get(precision, np.uint8)),
        shaped(core.scales(), SCALE_TYPES[core.scale_type]),
        shaped(core.sums()),
        None if row_scales is None else row_scales[..., 0],
        shaped(core.values()),
    )
