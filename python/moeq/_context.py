"""Contexts, and the keywords that every operator takes."""

import operator
from typing import Any, TypedDict

from moeq import _core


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


def _make_context(
    shared: bool, threads: int | None, device: str | None, partitions: int | None, isa: str | None
) -> _core.Context:
    return _core.Context.make(
        shared,
        0 if threads is None else integer(threads, "threads"),
        "cpu" if device is None else str(device),
        0 if partitions is None else integer(partitions, "partitions"),
        "" if isa is None else text(isa, "isa"),
    )


class Context:
    """The device, threads and scratch memory that the layers of a model share.

    `threads` defaults to the physical cores that affinity and the cgroup quota allow, and `isa` to `MOEQ_ISA` or the
    best of `moeq.isas()`.
    """

    def __init__(
        self, *, threads: int | None = None, device: str = "cpu", partitions: int | None = None, isa: str | None = None
    ) -> None:
        self._core = _make_context(False, threads, device, partitions, isa)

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
        if options.get(name) is not None and str(options.get(name)) != str(getattr(context, name)):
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


def stream_handle(stream: int | None) -> int:
    return 0 if stream is None else abs(integer(stream, "stream", 65))
