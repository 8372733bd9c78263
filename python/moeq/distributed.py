"""Expert parallelism on torch.distributed: each rank holds some experts, and tokens travel to them by all-to-all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import moeq
import moeq.torch
from moeq._context import integer

__all__ = ["Experts", "share"]

_TYPES = tuple(moeq.torch._FLOATS)
_BAD_ARGUMENTS = -1


def share(num_experts: int, group: dist.ProcessGroup | None = None) -> range:
    """The ids that this rank holds. Shares differ by one at most, and are empty if ranks outnumber the experts."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not in the group")
    count = integer(num_experts, "num_experts")
    return range(-(-count * rank // ranks), -(-count * (rank + 1) // ranks))


def _as_bytes(*matrices: Tensor) -> Tensor:
    return torch.cat([matrix.contiguous().view(torch.uint8) for matrix in matrices], 1)


@dataclass(frozen=True)
class _Exchange:
    """Three all-to-alls: the counts, the tokens with their routing, and the partial sums."""

    local: moeq.Experts | None
    num_experts: int
    hidden: int
    group: dist.ProcessGroup | None

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, mask: Tensor | None) -> Tensor:
        ranks = dist.get_world_size(self.group)
        if problem := self.problem_with(x, ids, weights, mask):
            self.swap(torch.full((ranks, 3), _BAD_ARGUMENTS, device=x.device))  # or the others would wait for this rank
            raise ValueError(problem)
        slots = ids.shape[-1]
        tokens = x.detach().reshape(-1, self.hidden)
        ids, weights = ids.reshape(len(tokens), slots).long(), weights.detach().reshape(len(tokens), slots)
        if mask is not None:
            ids = ids.masked_fill(mask.to(ids.device, torch.bool)[ids], -1)

        # A token goes once to each rank that holds any of its experts. An empty slot's owner is negative.
        owners = (ids * ranks).div(self.num_experts, rounding_mode="floor")
        targets, sent = (owners == torch.arange(ranks, device=ids.device)[:, None, None]).any(-1).nonzero().unbind(1)
        counts = targets.bincount(minlength=ranks).tolist()
        arriving = self.agree(counts, slots, x)
        own_ids = ids[sent].masked_fill(owners[sent] != targets[:, None], -1).int()
        rows = self.swap(_as_bytes(tokens[sent], own_ids, weights[sent].float()), counts, arriving)
        try:
            own_sums = self.compute(rows, slots, x.dtype)
        except Exception:  # the group must stay in step
            self.swap(rows.new_full((len(rows), self.hidden), torch.nan, dtype=torch.float32), arriving, counts)
            raise
        sums = self.swap(own_sums, arriving, counts)

        # One rank at a time, so that the order of the additions is fixed.
        y = tokens.new_zeros(tokens.shape, dtype=torch.float32)
        for some, their_sums in zip(sent.split(counts), sums.split(counts), strict=True):
            y.index_add_(0, some, their_sums)
        return y.to(x.dtype).reshape(x.shape)

    def problem_with(self, x: Tensor, ids: Tensor, weights: Tensor, mask: Tensor | None) -> str | None:
        if x.dtype not in _TYPES or x.shape[-1:] != (self.hidden,):
            return f"x holds {x.dtype} in shape {tuple(x.shape)}, and must hold rows of {self.hidden} f32, f16 or bf16"
        if ids.dtype not in (torch.int32, torch.int64) or ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
            return f"ids holds {ids.dtype} in shape {tuple(ids.shape)}, and must hold a row of integers for each token"
        if not weights.is_floating_point() or weights.shape != ids.shape:
            return f"weights holds {weights.dtype} in shape {tuple(weights.shape)}, and must hold a float for each id"
        if mask is not None and mask.shape != (self.num_experts,):
            return f"mask has shape {tuple(mask.shape)}, and must hold {self.num_experts} booleans"
        if ((ids < -1) | (ids >= self.num_experts)).any():
            return f"ids must be from -1 to {self.num_experts - 1}"
        return None

    def agree(self, counts: list[int], slots: int, x: Tensor) -> list[int]:
        """How many tokens each rank sends here."""
        form = [slots, _TYPES.index(x.dtype)]
        headers = self.swap(torch.tensor([[count, *form] for count in counts], device=x.device)).tolist()
        for rank, (count, *_) in enumerate(headers):
            if count == _BAD_ARGUMENTS:
                raise RuntimeError(f"rank {rank} gave its experts bad arguments, and has the details")
        if any(theirs != form for _, *theirs in headers):
            raise ValueError("every rank must give x the same type, and ids the same number of slots")
        return [count for count, *_ in headers]

    def compute(self, rows: Tensor, slots: int, dtype: torch.dtype) -> Tensor:
        if self.local is None or len(rows) == 0:
            return rows.new_empty((0, self.hidden), dtype=torch.float32)
        pieces = rows.to(self.local.device).split([self.hidden * dtype.itemsize, 4 * slots, 4 * slots], 1)
        x, ids, weights = (
            piece.flatten().clone().view(kind).view(len(rows), -1)
            for piece, kind in zip(pieces, (dtype, torch.int32, torch.float32), strict=True)
        )
        ids = (ids - share(self.num_experts, self.group).start).clamp(min=-1)
        sums: Tensor = self.local(x, ids, weights, out_dtype="f32")
        return sums.to(rows.device)

    def swap(self, rows: Tensor, sending: list[int] | None = None, arriving: list[int] | None = None) -> Tensor:
        arrived = rows.new_empty((len(rows) if arriving is None else sum(arriving), rows.shape[1]))
        dist.all_to_all_single(arrived, rows, arriving, sending, self.group)
        return arrived


class Experts(moeq.torch._RoutedModule):
    """A layer's experts, spread over a process group. `local` has the experts of `share`, or is None if that is empty.

    Each rank calls it with its own tokens, which may be none, and all ranks must make the same calls in the same order.
    """

    def __init__(
        self, local: moeq.Experts | None, num_experts: int, hidden_size: int, group: dist.ProcessGroup | None = None
    ) -> None:
        held = len(share(num_experts, group))
        sizes = (0, hidden_size) if local is None else (local.num_experts, local.hidden_size)
        if sizes != (held, hidden_size):
            raise ValueError(
                f"local has {sizes[0]} experts of hidden size {sizes[1]}, and must have {held} of {hidden_size}"
            )
        super().__init__(_Exchange(local, num_experts, hidden_size, group), num_experts, hidden_size)
        self.local = local

    @classmethod
    def from_checkpoint(
        cls, checkpoint: moeq.Checkpoint, layer: int, group: dist.ProcessGroup | None = None, **options: Any
    ) -> Experts:
        """Read only this rank's share of a layer. The options are those of `Checkpoint.experts`."""
        count, _, hidden = checkpoint.weights(layer).up.shape
        own = list(share(count, group))
        return cls(checkpoint.experts(layer, expert_map=own, **options) if own else None, count, hidden, group)
