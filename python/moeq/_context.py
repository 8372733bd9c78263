"""Contexts, and the keywords that every operator takes."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from moeq import _core
from moeq._gpu_arrays import current_stream, is_on_gpu


def integer(value: Any, name: str, bits: int = 32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}") from None
    if number.bit_length() >= bits:
        raise ValueError(f"{name} is out of range: {number}")
    return number


def real(value: Any, name: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(value)


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {value!r}")
    return value


@dataclass(frozen=True)
class CacheStats:
    """What a cache of experts holds, in bytes, and has done. Each expert of each call is a hit or a miss."""

    budget: int
    streamed_bytes: int
    held_bytes: int
    hits: int
    misses: int
    bytes_read: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)


def cache_stats_of(core: _core.Context | _core.Experts) -> CacheStats | None:
    numbers = core.cache_stats()
    return CacheStats(*numbers) if numbers else None


def _make_context(
    shared: bool,
    threads: int | None,
    device: str | None,
    partitions: int | None,
    isa: str | None,
    vram_budget: int | None = None,
    stream_tokens: int | None = None,
    ram_budget: int | str | None = None,
) -> _core.Context:
    if isinstance(ram_budget, str):
        ram_budget = _core.parse_bytes(ram_budget)
    return _core.Context.make(
        shared,
        0 if threads is None else integer(threads, "threads"),
        "cpu" if device is None else str(device),
        0 if partitions is None else integer(partitions, "partitions"),
        "" if isa is None else text(isa, "isa"),
        None if vram_budget is None else integer(vram_budget, "vram_budget", 64),
        0 if stream_tokens is None else integer(stream_tokens, "stream_tokens", 64),
        None if ram_budget is None else integer(ram_budget, "ram_budget", 64),
    )


class Context:
    """The device, threads and scratch memory that the layers of a model share.

    `threads` defaults to `OMP_NUM_THREADS`, or else the physical cores that affinity and the cgroup quota allow, and
    `isa` to `MOEQ_ISA` or the best of `moeq.isas()`.

    On the CPU, `ram_budget` is the bytes, or a size such as "24G", that the routed experts of all the context's layers
    may take. A `Checkpoint` then reads them from its files as calls need them.

    On a GPU, `vram_budget` is the bytes that the routed experts of all the context's layers may take there. The others
    run on the CPU, or are streamed to the GPU if they get `stream_tokens` tokens; by default that is measured.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        device: str = "cpu",
        partitions: int | None = None,
        isa: str | None = None,
        vram_budget: int | None = None,
        stream_tokens: int | None = None,
        ram_budget: int | str | None = None,
    ) -> None:
        self._core = _make_context(False, threads, device, partitions, isa, vram_budget, stream_tokens, ram_budget)

    @property
    def threads(self) -> int:
        return self._core.threads

    @property
    def device(self) -> str:
        return self._core.device

    @property
    def partitions(self) -> int:
        return self._core.partitions

    @property
    def isa(self) -> str:
        return self._core.isa

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory held now."""
        return self._core.scratch_bytes

    @property
    def cache_stats(self) -> CacheStats | None:
        """None without a `ram_budget`."""
        return cache_stats_of(self._core)

    def take_bad_id_flag(self) -> bool:
        """Whether a GPU has skipped an id outside the range since this was last asked. It sees calls that are done."""
        return self._core.take_bad_id_flag()

    @property
    def routing_counts(self) -> list[list[int]]:
        """With a `vram_budget`: the tokens that each expert of each layer has had. Set them in a later run."""
        return self._core.routing_counts()

    @routing_counts.setter
    def routing_counts(self, counts: Iterable[Iterable[int]]) -> None:
        try:
            numbers = [[integer(count, "a count", 64) for count in layer] for layer in counts]
        except TypeError:
            raise ValueError("routing_counts must have a list of numbers for each layer") from None
        self._core.set_routing_counts(numbers)

    def rebalance(self) -> None:
        """Move the most used experts to the GPU. Other threads may be making calls."""
        self._core.rebalance()

    @property
    def resident_experts(self) -> list[NDArray[np.bool_]]:
        """With a `vram_budget`: for each layer, which experts are on the GPU."""
        return [np.array(layer, np.bool_) for layer in self._core.resident_experts()]

    def __repr__(self) -> str:
        return f"moeq.Context(threads={self.threads}, device={self.device!r}, isa={self.isa!r})"


class Options(TypedDict, total=False):
    """The keywords of every operator. `threads`, `device`, `partitions` and `isa` stand for a shared context."""

    context: Context | None
    threads: int | None
    device: str | None
    partitions: int | None
    isa: str | None
    precision: str
    kernel: str
    batch_invariant: bool
    repack: bool


def core_context(options: Options) -> _core.Context:
    context = options.get("context")
    if context is None:
        return _make_context(
            True, options.get("threads"), options.get("device"), options.get("partitions"), options.get("isa")
        )
    if not isinstance(context, Context):
        raise ValueError(f"context must be a moeq.Context, not {type(context).__name__}")
    for name in ("threads", "device", "partitions", "isa"):
        if options.get(name) is not None and str(getattr(context, name)) not in (
            str(options.get(name)),
            f"{options.get(name)}:0",
        ):
            raise ValueError(f"{name} is {options.get(name)!r}, and the context has {getattr(context, name)!r}")
    return context._core


def core_options(options: Options) -> _core.Options:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    return _core.Options.make(
        core_context(options),
        text(options.get("precision", "auto"), "precision"),
        text(options.get("kernel", "auto"), "kernel"),
        bool(options.get("batch_invariant", False)),
        bool(options.get("repack", True)),
    )


def stream_handle(device: str, stream: Any, *arrays: Any) -> int:
    """The stream for a call with these arrays: the one given, or else the one that their library is using."""
    on_gpu = [array for array in arrays if is_on_gpu(array)]
    if on_gpu and not device.startswith("cuda"):
        where = "the CPU" if device == "cpu" else device
        raise ValueError(f'an array is on a GPU, and the operator on {where}: build it with device="cuda"')
    if stream is None:
        return (current_stream(on_gpu[0]) or 0) if on_gpu else 0
    return abs(integer(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)), "stream", 65))
