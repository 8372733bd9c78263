"""Router, Experts, Linear and LinearGroup.

Inputs have shape [..., cols]. A result has the input's library and, unless `out` or `out_dtype` says otherwise, its
type. Calls release the GIL, and several threads may call one operator at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from moeq import _core
from moeq._arrays import (
    Array,
    Matrix,
    Result,
    float_argument,
    integer_argument,
    mask_argument,
    matrix_argument,
    parameter,
    several,
)
from moeq._context import CacheStats, Options, cache_stats_of, core_options, integer, real, stream_handle, text
from moeq._export import core_buffers, core_ranges
from moeq._pending import Pending
from moeq._weights import Operand, Weights, core_operand, small_integers

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


@dataclass(frozen=True)
class Activation:
    """h = min(f(min(g, gate_limit)), output_limit) * (clip(u, -up_limit, up_limit) + up_offset)

    for gate value g and up value u. `kind` names f: "silu" (v * sigmoid(alpha * v)), "gelu", "gelu_tanh", "relu" or
    "relu2". An expert with no gate has h = min(f(min(u, gate_limit)), output_limit).

    "situ" is Kimi K3's, with soft limits. For s(v, limit) = limit * tanh(v / limit), s(g, gate_limit) * sigmoid(g)
    stands for f(min(g, gate_limit)), and s(u, up_limit) for the clip.
    """

    kind: str = "silu"
    alpha: float = 1.0
    gate_limit: float = math.inf
    up_limit: float = math.inf
    output_limit: float = math.inf
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        text(self.kind, "kind")
        for field in fields(self)[1:]:
            object.__setattr__(self, field.name, real(getattr(self, field.name), field.name))


def route(
    run: Callable[[Matrix, Matrix, Matrix, int], None],
    device: str,
    top_k: int,
    value: Array,
    name: str,
    out: tuple[Array, Array] | None,
    out_dtype: Any,
    stream: Any,
) -> tuple[Array, Array]:
    """A call that returns ids and weights."""
    rows = float_argument(value, name)
    shape = (*rows.shape[:-1], top_k)
    ids_out, weights_out = several(out, 2)
    ids = Result(value, ids_out, shape, np.dtype(np.int32))
    weights = Result(value, weights_out, shape, np.dtype(np.float32), out_dtype)
    run(
        matrix_argument(rows, name),
        ids.matrix,
        weights.matrix,
        stream_handle(device, stream, value, ids_out, weights_out),
    )
    return ids.deliver(), weights.deliver()


class _Operator:
    _device: str

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes

    @property
    def device(self) -> str:
        return self._device


class Router(_Operator):
    """Scores logits and picks each token's experts, best first. Ties go to the lower id, and NaN ranks last.

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus". `bias` is added to the scores for selection only. Experts
    form `groups` runs of ids, ranked by `group_scoring` ("top2_sum" or "max"), and only the best `top_groups` are
    chosen from. `normalize` divides the chosen scores by their sum, and `scale` then multiplies them.
    """

    def __init__(
        self,
        top_k: int,
        scoring: str = "softmax",
        normalize: bool = True,
        bias: Array | None = None,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        *,
        group_scoring: str = "top2_sum",
        **options: Unpack[Options],
    ) -> None:
        self._top_k = integer(top_k, "top_k")
        bias = parameter(bias, "bias")
        if bias is not None and bias.squeeze().ndim > 1:
            raise ValueError(f"bias has shape {bias.shape}, and must have one value for each expert")
        settings = core_options(options)
        self._device = settings.device
        self._core = _core.Router.make(
            self._top_k,
            text(scoring, "scoring"),
            bool(normalize),
            bias,
            integer(groups, "groups"),
            integer(top_groups, "top_groups"),
            text(group_scoring, "group_scoring"),
            real(scale, "scale"),
            settings,
        )

    @property
    def top_k(self) -> int:
        return self._top_k

    def __call__(
        self, logits: Array, *, out: tuple[Array, Array] | None = None, out_dtype: Any = None, stream: Any = None
    ) -> tuple[Array, Array]:
        """From logits [..., experts], int32 ids and f32 weights [..., top_k]."""
        return route(self._core.run, self._device, self._top_k, logits, "logits", out, out_dtype, stream)

    def explain(self, tokens: int) -> str:
        """The kernel that would run."""
        return self._core.explain(integer(tokens, "tokens", 64))


class Experts(_Operator):
    """y[t] = sum over slots s of weights[t, s] * down_e(activation(gate_e x[t], up_e x[t])), where e = ids[t, s].

    `gate` (or None) and `up` are [experts, intermediate, hidden], and `down` is [experts, hidden, intermediate].
    `activation` is an `Activation`, the name of its kind, or "swiglu_oai". A bias is [experts, rows].
    With `expert_map`, id i means expert `expert_map[i]` of the weights, and only those that it names are packed.
    """

    def __init__(
        self,
        gate: Operand | None,
        up: Operand,
        down: Operand,
        activation: str | Activation = "silu",
        *,
        gate_bias: Array | None = None,
        up_bias: Array | None = None,
        down_bias: Array | None = None,
        weight_before_expert: bool = False,
        expert_map: Array | None = None,
        **options: Unpack[Options],
    ) -> None:
        settings = core_options(options)
        self._device = settings.device
        slots = small_integers(expert_map, "expert_map", np.int32)
        if slots is not None and slots.ndim != 1:
            raise ValueError(f"expert_map has shape {slots.shape}, and must have one dimension")
        self._core = _core.Experts.make(
            None if gate is None else core_operand(gate, "gate"),
            core_operand(up, "up"),
            core_operand(down, "down"),
            astuple(activation) if isinstance(activation, Activation) else text(activation, "activation"),
            parameter(gate_bias, "gate_bias", up.shape[:-1]),
            parameter(up_bias, "up_bias", up.shape[:-1]),
            parameter(down_bias, "down_bias", down.shape[:-1]),
            bool(weight_before_expert),
            slots,
            settings,
        )

    @classmethod
    def _wrap(cls, core: _core.Experts, device: str) -> Experts:
        experts = cls.__new__(cls)
        experts._core, experts._device = core, device
        return experts

    @property
    def num_experts(self) -> int:
        return self._core.num_experts

    @property
    def intermediate_size(self) -> int:
        return self._core.intermediate_size

    @property
    def hidden_size(self) -> int:
        return self._core.hidden_size

    def __call__(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        *,
        mask: Array | None = None,
        out: Array | None = None,
        out_dtype: Any = None,
        stream: Any = None,
    ) -> Array:
        """x is [..., hidden], and ids and weights are [..., slots]. `out` may be x.

        An id of -1 is an empty slot, and so is one whose entry in `mask`, [experts], is true.
        """
        y, arguments = self._arguments(x, ids, weights, mask, out, out_dtype, stream)
        self._core.run(*arguments)
        return y.deliver()

    def submit(
        self,
        x: Array,
        ids: Array,
        weights: Array,
        *,
        mask: Array | None = None,
        out: Array | None = None,
        out_dtype: Any = None,
        stream: Any = None,
    ) -> Pending:
        """Check the arguments and return. The mask is copied; leave the other arrays alone until `wait` returns."""
        y, arguments = self._arguments(x, ids, weights, mask, out, out_dtype, stream)
        return Pending(self._core.submit(arguments, *arguments), y)

    def _arguments(
        self, x: Array, ids: Array, weights: Array, mask: Array | None, out: Array | None, out_dtype: Any, stream: Any
    ) -> tuple[Result, tuple[Matrix, Matrix, Matrix, Matrix, int, Any]]:
        tokens, slots, shares = float_argument(x, "x"), integer_argument(ids, "ids"), float_argument(weights, "weights")
        if slots.shape[:-1] != tokens.shape[:-1]:
            raise ValueError(f"ids has shape {slots.shape}, and must have a row for each token of x, {tokens.shape}")
        if shares.shape != slots.shape:
            raise ValueError(f"weights has shape {shares.shape}, and must have that of ids, {slots.shape}")
        y = Result(x, out, (*tokens.shape[:-1], self.hidden_size), tokens.dtype, out_dtype)
        return y, (
            matrix_argument(tokens, "x"),
            matrix_argument(slots, "ids"),
            matrix_argument(shares, "weights"),
            y.matrix,
            stream_handle(self._device, stream, x, ids, weights, out),
            mask_argument(mask, self.num_experts),
        )

    def export(
        self,
        expert: int,
        parts: int | None = None,
        *,
        ranges: Sequence[Sequence[int]] | None = None,
        out: Sequence[Sequence[Array | None]] | None = None,
    ) -> list[tuple[Weights | None, Weights, Weights]]:
        """One expert's original bytes and scales, as (gate, up, down) for each part.

        It is cut along the intermediate size, into equal `parts` or at `ranges`, a list of (first, end). A cut inside a
        block is an error. `out` has an `ExportBuffers` for each part, and the results are then views of those.
        """
        cuts, buffers = core_ranges(ranges), core_buffers(out)
        if parts is None:
            parts = 1 if cuts else len(buffers) or 1
        results = self._core.export(integer(expert, "expert", 64), integer(parts, "parts", 64), cuts, buffers)
        wrap = partial(Weights._wrap, dense=True)
        return [(None if gate is None else wrap(gate), wrap(up), wrap(down)) for gate, up, down in results]

    @property
    def cache_stats(self) -> CacheStats | None:
        """Of the cache that the experts stream through, for all its layers. None if they are all in memory."""
        return cache_stats_of(self._core)

    def explain(self, tokens: int) -> str:
        """The kernels that would run for an expert that gets this many tokens."""
        return self._core.explain(integer(tokens, "tokens", 64))


class Linear(_Operator):
    """A product with one matrix, or with the matrix of a bank that each slot's id picks."""

    def __init__(self, weights: Operand, **options: Unpack[Options]) -> None:
        settings = core_options(options)
        self._device = settings.device
        self._core = _core.Linear(core_operand(weights, "weights"), settings)
        self._shape = weights.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __call__(
        self,
        x: Array,
        ids: Array | None = None,
        *,
        out: Array | None = None,
        out_dtype: Any = None,
        stream: Any = None,
    ) -> Array:
        """Dense: [..., cols] to [..., rows]. With ids [..., k]: [..., cols] or [..., k, cols] to [..., k, rows].

        An id of -1 gives a row of zeros.
        """
        tokens = float_argument(x, "x")
        slots = None if ids is None else integer_argument(ids, "ids")
        if slots is not None and tokens.shape[:-1] not in (slots.shape, slots.shape[:-1], (*slots.shape[:-1], 1)):
            raise ValueError(
                f"x has shape {tokens.shape}, and must have a row for each token or slot of ids, {slots.shape}"
            )
        leading = tokens.shape[:-1] if slots is None else slots.shape
        y = Result(x, out, (*leading, self._shape[-2]), tokens.dtype, out_dtype)
        self._core.run(
            matrix_argument(tokens, "x"),
            None if slots is None else matrix_argument(slots, "ids"),
            y.matrix,
            stream_handle(self._device, stream, x, ids, out),
        )
        return y.deliver()

    def explain(self, tokens: int) -> str:
        """The kernel that would run for a matrix that gets this many tokens."""
        return self._core.explain(integer(tokens, "tokens", 64))


class LinearGroup(_Operator):
    """Dense products of one input, which is quantized once, in one parallel region."""

    def __init__(self, weights: Sequence[Operand], **options: Unpack[Options]) -> None:
        if not isinstance(weights, Sequence):
            raise ValueError(f"weights must be a list, not {type(weights).__name__}")
        operands = [core_operand(one, f"weights[{index}]") for index, one in enumerate(weights)]
        settings = core_options(options)
        self._device = settings.device
        self._core = _core.LinearGroup(operands, settings)
        self._rows = [one.shape[-2] for one in weights]

    def __call__(
        self, x: Array, *, out: Sequence[Array] | None = None, out_dtype: Any = None, stream: Any = None
    ) -> tuple[Array, ...]:
        """From [..., cols], an array [..., rows] for each matrix."""
        tokens = float_argument(x, "x")
        results = [
            Result(x, one, (*tokens.shape[:-1], rows), tokens.dtype, out_dtype)
            for one, rows in zip(several(out, len(self._rows)), self._rows, strict=True)
        ]
        self._core.run(
            matrix_argument(tokens, "x"),
            [y.matrix for y in results],
            stream_handle(self._device, stream, x, *out or ()),
        )
        return tuple(y.deliver() for y in results)

    def explain(self, tokens: int) -> str:
        """The kernel for each matrix."""
        return self._core.explain(integer(tokens, "tokens", 64))
