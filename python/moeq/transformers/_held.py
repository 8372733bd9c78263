"""What stands in for the parameters of a module whose experts are in moeq."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import moeq
import moeq.torch
from moeq._deferred import Deferred, check_loaded
from moeq._parts import ExpertParts
from moeq.transformers._layout import Layout, activate


class Update(NamedTuple):
    """A low-rank change of the parameter `name`: scaling * lhs @ rhs."""

    name: str
    lhs: Tensor
    rhs: Tensor
    scaling: float


def has_norm(module: Any) -> bool:
    """After each expert."""
    return getattr(module, "has_post_expert_norm", False)


def sum_slots(module: Any, outputs: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
    """`outputs` has a row for each slot."""
    slots = ids.flatten()
    if has_norm(module):
        outputs = module._apply_post_expert_norm(outputs, slots.clamp(min=0))
    outputs = outputs if weights is None else outputs * weights.float().reshape(-1, 1)
    return outputs.masked_fill(slots[:, None] < 0, 0).view(*ids.shape, outputs.shape[1]).sum(1)


@dataclass
class Held:
    layout: Layout
    shapes: dict[str, torch.Size]
    dtype: torch.dtype
    parts: ExpertParts | None
    """None if the experts are spread over processes."""
    fused: bool = True
    """Whether moeq has the module's activation."""
    nbytes: int = 0
    merged: dict[int, Update] = field(default_factory=dict)
    """By a number that no other merge has."""
    active: list[Update] = field(default_factory=list)
    """During a call."""
    products: list[moeq.torch.Linear | None] = field(default_factory=list)
    """Gate, up and down apart, on the same memory."""

    @property
    def updates(self) -> list[Update]:
        return [*self.merged.values(), *self.active]

    def _low_rank(self, name: str, inputs: Tensor, ids: Tensor, outputs: Tensor) -> Tensor:
        """Adds the updates' share to `outputs`. Each of the three has a row for each slot."""
        for update in (update for update in self.updates if update.name == name):
            into, out_of = (update.lhs, update.rhs) if self.layout.transposed else (update.rhs.mT, update.lhs.mT)
            for expert in ids[ids >= 0].unique().tolist():
                slots = (ids == expert).nonzero()[:, 0]
                change = inputs[slots] @ into[expert].to(inputs) @ out_of[expert].to(inputs)
                outputs = outputs.index_add_(0, slots, change.to(outputs), alpha=update.scaling)
        return outputs

    def run_apart(self, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """A call for each product, with the module's own activation. Quantized weights cannot take an update, so it
        is added to the products."""
        parts, (first_name, down_name) = self.parts, self.layout.matrices
        assert parts is not None
        if not self.products:
            self.products = [None if one is None else moeq.torch.Linear(one, **parts.options) for one in parts.matrices]
        gate, up, down = self.products
        assert up is not None and down is not None
        tokens, slots, shares = x.float(), ids.flatten(), weights.float().reshape(-1, 1)

        def add_bias(values: Tensor, name: str) -> Tensor:
            return values + self.layout.bias(parts, name).to(values)[slots] if self.layout.biased else values

        first = self.layout.join(None if gate is None else gate(tokens, ids), up(tokens, ids), 2).flatten(0, 1)
        first = self._low_rank(first_name, tokens.repeat_interleave(ids.shape[1], 0), slots, first)
        inner = activate(module, add_bias(first * shares if parts.weight_before_expert else first, first_name))
        y = add_bias(self._low_rank(down_name, inner, slots, down(inner, slots[:, None])[:, 0]), down_name)
        return sum_slots(module, y, ids, None if parts.weight_before_expert else weights).to(x.dtype)

    def entries(self, module: Any) -> Iterator[tuple[str, Deferred]]:
        """For a `state_dict`. Quantized weights decode to float32, which holds them exactly."""
        parts = self.parts
        if parts is None:
            return
        formats = {matrix.format for matrix in parts.matrices if matrix is not None}
        dtype = self.dtype if formats == {moeq.torch._FLOATS.get(self.dtype)} else torch.float32

        def read(name: str, updates: list[Update]) -> Tensor:
            if name.endswith("_bias"):
                return self.layout.bias(parts, name).to(dtype, copy=True)
            values = self.layout.decode(module.moeq.operator, name, self.shapes[name], dtype)
            for update in (update for update in updates if update.name == name):
                values.baddbmm_(update.lhs.to(values), update.rhs.to(values), alpha=update.scaling)
            return values

        for name, shape in self.shapes.items():
            yield (
                name,
                Deferred(shape, dtype, partial(read, name, list(self.merged.values())), (id(parts), *self.merged)),
            )


def add_entries(module: Any, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, entry in module.moeq_held.entries(module):
        state[prefix + name] = entry
        state.pop(prefix + "moeq.packed", None)


def check_entries(module: Any, state: dict[str, Any], prefix: str, *others: Any) -> None:
    for name, entry in module.moeq_held.entries(module):
        check_loaded(state, prefix + name, entry, errors=others[-1])
