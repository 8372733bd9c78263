"""The arguments of `Experts.export`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeq._arrays import Array, to_numpy
from moeq._weights import sizes


class ExportBuffers(NamedTuple):
    """Where one part of an expert is written: contiguous arrays of any type, with exactly the right number of bytes.

    Gate rows come before up rows, and so do their scales. Biases go where zero points would.
    What is None goes to new memory.
    """

    gate_up: Array | None = None
    down: Array | None = None
    gate_up_scales: Array | None = None
    down_scales: Array | None = None
    gate_up_zero_points: Array | None = None
    down_zero_points: Array | None = None


def _bytes(value: Array | None, name: str) -> NDArray[Any]:
    if value is None:
        return np.empty(0, np.uint8)
    array = to_numpy(value, name, writable=True)
    if array.size == 0 or not array.flags.c_contiguous or array.dtype.hasobject:
        raise ValueError(f"{name} must be a contiguous array of numbers, and not empty")
    return array.reshape(-1).view(np.uint8)


def core_buffers(out: Sequence[Sequence[Array | None]] | None) -> list[list[NDArray[Any]]]:
    if out is None:
        return []
    names = ExportBuffers._fields
    if (
        not isinstance(out, Sequence)
        or not out
        or not all(isinstance(p, Sequence) and len(p) <= len(names) for p in out)
    ):
        raise ValueError("out must be a list with a moeq.ExportBuffers for each part")
    return [
        [_bytes(value, f"{name} of part {index}") for name, value in zip(names, ExportBuffers(*part), strict=True)]
        for index, part in enumerate(out)
    ]


def core_ranges(ranges: Sequence[Sequence[int]] | None) -> list[tuple[int, ...]]:
    if ranges is None:
        return []
    if not isinstance(ranges, Sequence | np.ndarray) or len(ranges) == 0:
        raise ValueError(f"ranges must be a list of (first, end), not {ranges!r}")
    return [sizes(one, "a range", (2,), "(first, end)") for one in ranges]
