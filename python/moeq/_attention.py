"""Attention over a KV cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from moeq import _core
from moeq._arrays import FLOATS, Array, float_dtype, floats, matrix, parameter, to_library, to_numpy
from moeq._context import Options, core_options, real, text
from moeq._operators import _Operator
from moeq._weights import Weights, small_integers

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FORMATS = {dtype: format for format, dtype in FLOATS.items()}


def _is_viewable(array: NDArray[Any]) -> bool:
    """Each head is contiguous, and none is repeated by broadcasting."""
    moves = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return 0 not in moves and (array.shape[-1] == 1 or array.strides[-1] == array.itemsize)


def _heads(value: Array, name: str) -> NDArray[Any]:
    array = floats(value, name)
    if array.ndim != 3:
        raise ValueError(
            f"{name} has shape {array.shape}, and must be [{'tokens' if name == 'q' else 'cells'}, heads, size]"
        )
    return array if _is_viewable(array) else array.copy()


def _bytes(array: NDArray[Any]) -> tuple[NDArray[np.uint8], str]:
    return array.view(np.uint8), _FORMATS[array.dtype]


def _cache(value: Array | Weights, name: str) -> tuple[tuple[NDArray[np.uint8], str], int]:
    """With the size of a head."""
    if not isinstance(value, Weights):
        array = _heads(value, name)
        return _bytes(array), array.shape[2]
    if len(value.shape) != 3:
        raise ValueError(f"{name} has shape {value.shape}, and must be (kv_heads, cells, size)")
    if value.expert_scales is not None or value.input_scales is not None or value.hadamard_block:
        raise _core.UnsupportedError(
            f"{name} has expert_scales, input_scales or a rotation, which attention does not apply"
        )
    return (value.data.swapaxes(0, 1), value.format), value.shape[2]


def _mask(value: Array | None) -> NDArray[Any] | None:
    if value is None:
        return None
    array = to_numpy(value, "mask")
    array = np.where(array, np.float16(0), np.float16(-np.inf)) if array.dtype == np.bool_ else floats(value, "mask")
    if array.ndim != 2:
        raise ValueError(f"mask has shape {array.shape}, and must be [tokens, cells]")
    return matrix(array, "mask")


class Attention(_Operator):
    """y = softmax(scale * q k + mask) v, on the CPU. Consecutive query heads share a head of the cache.

    `scale` is 1 / sqrt(d) by default. `soft_cap` turns a score s into soft_cap * tanh(s / soft_cap). `sinks`, [heads],
    are the scores of one more cell, whose value is zero. `alibi` is the largest bias, usually 8: each head's slope
    multiplies the mask or, if there is none, the negative distance from the token to the cell.
    """

    def __init__(
        self,
        scale: float | None = None,
        soft_cap: float = 0.0,
        sinks: Array | None = None,
        alibi: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        settings, sinks = core_options(options), parameter(sinks, "sinks")
        if sinks is not None and sinks.ndim != 1:
            raise ValueError(f"sinks has shape {sinks.shape}, and must have one value for each head")
        self._device = settings.device
        scale = None if scale is None else real(scale, "scale")
        self._core = _core.Attention(scale, real(soft_cap, "soft_cap"), sinks, real(alibi, "alibi"), settings)

    def __call__(
        self,
        q: Array,
        k: Array | Weights,
        v: Array | Weights,
        mask: Array | None = None,
        causal: bool = False,
        *,
        cells: Array | None = None,
        out: Array | None = None,
        out_dtype: Any = None,
    ) -> Array:
        """From q [tokens, heads, d], k [cells, kv_heads, d] and v [cells, kv_heads, dv], to [tokens, heads, dv].

        k and v may be `Weights` of shape (kv_heads, cells, size), in q8_0 or q4_0. `mask`, [tokens, cells], is added to
        the scores; a cell at -inf, or False, is hidden. With `causal` the last token stands at the last cell, and none
        sees a later one. `cells` picks cells of the cache, or hides one with -1. A token that sees none gets zeros.
        """
        queries, (keys, _), (values, size) = _heads(q, "q"), _cache(k, "k"), _cache(v, "v")
        index = small_integers(cells, "cells", np.int32)
        if index is not None and (index.ndim != 1 or index.size == 0):
            raise ValueError(f"cells has shape {index.shape}, and must be a list of one or more")
        dtype = queries.dtype if out_dtype is None else float_dtype(out_dtype, "out_dtype")
        y = np.empty((*queries.shape[:2], size), dtype) if out is None else to_numpy(out, "out", writable=True)
        if y.dtype not in (_FORMATS if out_dtype is None else (dtype,)):
            raise ValueError(f"out holds {y.dtype}, and must hold {'floats' if out_dtype is None else dtype}")
        if y.ndim != 3 or not (y.size == 0 or _is_viewable(y)):
            raise ValueError(f"out has shape {y.shape}, and must be [tokens, heads, size] with contiguous heads")
        self._core.run(_bytes(queries), keys, values, _bytes(y), _mask(mask), bool(causal), index)
        return to_library(y, q) if out is None else out

    def explain(self, cache: str = "f16") -> str:
        """The kernel that would run on a cache of this format."""
        return self._core.explain(text(cache, "cache"))
