"""The buffers between a GPU and the CPU's experts, which all the layers of a model share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Slot:
    """Room for `capacity` tokens. A call uses the first rows."""

    def __init__(self, capacity: int, top_k: int, like: Tensor) -> None:
        def on_host(cols: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((capacity, cols), dtype=dtype, device="cpu", pin_memory=like.is_cuda)

        with torch.inference_mode(False):
            self.x, self.y, self.deferred_y = (on_host(like.shape[-1], like.dtype) for _ in range(3))
            self.ids, self.weights = on_host(top_k, torch.int64), on_host(top_k, torch.float32)
            self.result = like.new_empty((capacity, like.shape[-1]))


@dataclass(frozen=True)
class Deferred:
    """A sum that a layer has left for the next."""

    layer: int
    rows: Tensor


class Buffers:
    """Calls take two slots in turn: a layer's deferred experts still read one while the next layer fills the other.

    Slots grow by doubling and are never replaced, since queued work and captured graphs hold their addresses.
    """

    def __init__(self, top_k: int) -> None:
        self._top_k, self._turn = top_k, 0
        self._pairs: dict[tuple[torch.device, torch.dtype], list[tuple[Slot, Slot]]] = {}
        self.deferred: Deferred | None = None

    def next_slot(self, x: Tensor, least_capacity: int) -> Slot:
        pairs = self._pairs.setdefault((x.device, x.dtype), [])
        if not pairs or len(pairs[-1][0].x) < len(x):
            capacity = 1 << (max(len(x), least_capacity, 1) - 1).bit_length()
            pairs.append((Slot(capacity, self._top_k, x), Slot(capacity, self._top_k, x)))
        self._turn ^= 1
        return pairs[-1][self._turn]

    def release(self, calls: dict[Any, Any]) -> None:
        """Empty a table of what streams have the addresses of, once they have drained."""
        for device, _ in self._pairs:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        calls.clear()

    def clear(self) -> None:
        self._pairs, self.deferred = {}, None
