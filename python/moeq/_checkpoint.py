"""The MoE layers of a model on disk."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from moeq import _core
from moeq._arrays import (
    FLOATS,
    Array,
    Matrix,
    Result,
    View,
    float_argument,
    integer_argument,
    mask_argument,
    matrix_argument,
)
from moeq._context import Options, core_options, integer, stream_handle, text
from moeq._gpu_arrays import GpuArray
from moeq._operators import Activation, Experts, route
from moeq._parts import ExpertParts
from moeq._pending import Pending
from moeq._quantize import Formats, quantize
from moeq._weights import PackedWeights, Weights, small_integers

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class LayerWeights:
    """Views of a layer's tensors in the file."""

    router: Weights | None
    """None, like the shared expert, if the checkpoint was opened for its experts only."""
    gate: Weights | None
    up: Weights
    down: Weights
    shared_gate: Weights | None = None
    shared_up: Weights | None = None
    shared_down: Weights | None = None
    top_k: int = 0


def _column(token_ids: Array | None, x: View) -> Matrix | None:
    if token_ids is None:
        return None
    numbers, wanted = integer_argument(token_ids, "token_ids"), x.shape[:-1]
    if numbers.shape != wanted:
        raise ValueError(f"token_ids has shape {numbers.shape}, and must have {wanted}")
    return matrix_argument(numbers.as_column() if isinstance(numbers, GpuArray) else numbers[..., None], "token_ids")


class Layer:
    """A whole MoE block, from `Checkpoint.layer`: the router, the routed experts and the shared one."""

    def __init__(self, core: _core.Layer, device: str = "cpu") -> None:
        self._core, self._device = core, device
        self._experts = Experts._wrap(core.experts(), device)

    @property
    def experts(self) -> Experts:
        """The routed experts alone, which share the layer's weights."""
        return self._experts

    @property
    def num_experts(self) -> int:
        return self._experts.num_experts

    @property
    def top_k(self) -> int:
        return self._core.top_k

    @property
    def hidden_size(self) -> int:
        """Of the tokens. Latent experts have a smaller one."""
        return self._core.hidden_size

    @property
    def intermediate_size(self) -> int:
        return self._experts.intermediate_size

    @property
    def vocabulary(self) -> int:
        """The number of token ids if the layer routes by them, and otherwise 0."""
        return self._core.vocabulary

    def __call__(
        self,
        x: Array,
        *,
        token_ids: Array | None = None,
        mask: Array | None = None,
        out: Array | None = None,
        out_dtype: Any = None,
        stream: Any = None,
    ) -> Array:
        """x is [..., hidden]. Layers that route by token id need `token_ids`, [...]. `out` may be x.

        Routed experts whose entry in `mask`, [experts], is true add nothing. They still take part in the routing.
        """
        y, arguments = self._arguments(x, token_ids, mask, out, out_dtype, stream)
        self._core.run(*arguments)
        return y.deliver()

    def submit(
        self,
        x: Array,
        *,
        token_ids: Array | None = None,
        mask: Array | None = None,
        out: Array | None = None,
        out_dtype: Any = None,
        stream: Any = None,
    ) -> Pending:
        """As `Experts.submit`."""
        y, arguments = self._arguments(x, token_ids, mask, out, out_dtype, stream)
        return Pending(self._core.submit(arguments, *arguments), y)

    def _arguments(
        self, x: Array, token_ids: Array | None, mask: Array | None, out: Array | None, out_dtype: Any, stream: Any
    ) -> tuple[Result, tuple[Matrix, Matrix | None, Matrix, int, Any]]:
        tokens = float_argument(x, "x")
        y = Result(x, out, (*tokens.shape[:-1], self.hidden_size), tokens.dtype, out_dtype)
        return y, (
            matrix_argument(tokens, "x"),
            _column(token_ids, tokens),
            y.matrix,
            stream_handle(self._device, stream, x, token_ids, out),
            mask_argument(mask, self.num_experts),
        )

    def route(
        self,
        x: Array,
        *,
        token_ids: Array | None = None,
        out: tuple[Array, Array] | None = None,
        out_dtype: Any = None,
        stream: Any = None,
    ) -> tuple[Array, Array]:
        """The routing alone: int32 ids and f32 weights, [..., top_k]."""
        column = None if token_ids is None else _column(token_ids, float_argument(x, "x"))
        stream_handle(self._device, stream, token_ids)
        return route(
            lambda rows, *rest: self._core.route(rows, column, *rest),
            self._device,
            self.top_k,
            x,
            "x",
            out,
            out_dtype,
            stream,
        )

    def explain(self, tokens: int) -> str:
        """The kernels that a call with this many tokens would use if routing were even."""
        return self._core.explain(integer(tokens, "tokens", 64))


class Checkpoint:
    """A GGUF file, any shard of one, or a Hugging Face folder. Opening reads only the files' headers.

    With `experts_only` the model may be of any family: only its routed experts count, and `layer` is refused.
    """

    def __init__(self, path: str | os.PathLike[str], *, experts_only: bool = False) -> None:
        if "\0" in os.fsdecode(path):
            raise ValueError("path has a null character")
        self._core = _core.Checkpoint(path, bool(experts_only))

    @property
    def architecture(self) -> str:
        return self._core.architecture

    @property
    def files(self) -> list[Path]:
        return self._core.files

    @property
    def moe_layers(self) -> list[int]:
        """The numbers of the blocks that have experts."""
        return self._core.moe_layers

    @property
    def tensor_names(self) -> list[str]:
        return self._core.tensor_names

    def tensor(self, name: str) -> Weights:
        """A view of any tensor of a GGUF file, or of a matrix in a folder, with its scales.

        In a folder a quantized one is named as it was before, such as "q_proj.weight".
        """
        core = self._core.tensor(text(name, "name"))
        return Weights._wrap(core, dense=core.shape[0] == 1)

    def weights(self, layer: int) -> LayerWeights:
        router, (gate, up, down), shared, *_, top_k = self._core.weights(integer(layer, "layer"))
        wrap = Weights._wrap
        shared_gate, shared_up, shared_down = (
            None if one is None else wrap(one, dense=True) for one in shared or (None, None, None)
        )
        return LayerWeights(
            None if router is None else wrap(router, dense=True),
            None if gate is None else wrap(gate),
            wrap(up),
            wrap(down),
            shared_gate,
            shared_up,
            shared_down,
            top_k,
        )

    def layer(self, layer: int, **options: Unpack[Options]) -> Layer:
        """Pack the layer, and release the file pages that it came from.

        On the CPU its routed experts are streamed instead if the context has a `ram_budget`, if `MOEQ_RAM_BUDGET` is
        set, or if the model does not fit in memory. With `repack=False` it runs from the file. Each call builds a new
        layer, so keep the result.
        """
        settings = core_options(options)
        return Layer(self._core.layer(integer(layer, "layer"), settings), settings.device)

    def experts(
        self,
        layer: int,
        format: str | None = None,
        *,
        down_format: str | None = None,
        expert_map: Array | None = None,
        activation: str | Activation | None = None,
        **options: Unpack[Options],
    ) -> Experts:
        """A layer's routed experts alone, for a host that has its own router. It packs as `layer` does.

        Only those in `expert_map` are read. Experts that are stored as floats are quantized if `format` is given;
        `down_format` is another for the down matrices. `activation` takes the place of the model's, and is needed if
        moeq does not know its family.
        """
        return self._read_experts(layer, Formats.of(format, down_format), expert_map, activation, options).build()

    def _read_experts(
        self,
        layer: int,
        formats: Formats,
        expert_map: Array | None,
        activation: str | Activation | None,
        options: Options,
    ) -> ExpertParts:
        if activation is None and not self._core.knows_family:
            raise _core.UnsupportedError(
                f"moeq does not know the activation of {self.architecture!r}: pass activation="
            )
        settings = core_options(options)
        _, cores, _, stored_activation, biases, weight_before_expert, _ = self._core.weights(integer(layer, "layer"))
        count = cores[1].shape[0]
        slots = small_integers(np.arange(count) if expert_map is None else expert_map, "expert_map", np.int32)
        if slots is None or slots.ndim != 1 or slots.min() < 0 or slots.max() >= count:
            raise ValueError(f"expert_map must be a list of experts from 0 to {count - 1}")
        kept, places = np.unique(slots, return_inverse=True)
        views: list[Any] = [None if core is None else Weights._wrap(core).select(kept) for core in cores]
        formats.check_source(*views)

        operands = list(views)
        stay = [i for i, view in enumerate(views) if view is not None and formats[i] in (None, view.format)]
        context = options.get("context")
        has_budget = context is not None and context.cache_stats is not None
        if has_budget and not settings.repack:
            raise ValueError("the context has a ram_budget, and repack is off")
        if len(stay) != sum(view is not None for view in views) and (has_budget or _core.ram_budget_setting()):
            raise _core.UnsupportedError(
                "a RAM budget streams experts as they are stored, so format cannot change them"
            )
        if settings.repack:
            packed = self._core.pack(layer, [views[i]._core for i in stay], settings)
            for i, core in zip(stay, packed, strict=True):
                operands[i] = PackedWeights._wrap(core, views[i], settings.device)
        for i, (view, wanted) in enumerate(zip(views, formats, strict=True)):
            if view is not None and wanted is not None and i not in stay:
                scaled = view.expert_scales is not None or view.input_scales is not None or view.hadamard_block
                values = view.dequantize() if scaled else view.data.view(FLOATS[view.format])
                operands[i] = quantize(values, wanted, threads=settings.threads)
                self._core.release(view._core)
        return ExpertParts(
            operands,
            [bias.reshape(count, -1)[kept] if bias.size else None for bias in biases],
            Activation(*stored_activation) if activation is None else activation,
            weight_before_expert,
            options,
            None if np.array_equal(slots, kept) else places,
        )

    def __repr__(self) -> str:
        return f"<moeq.Checkpoint {self.architecture}, {len(self.moe_layers)} MoE layers>"
