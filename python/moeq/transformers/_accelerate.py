"""Move the experts of a loaded model."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

import moeq
import moeq.torch
from moeq import _core
from moeq._context import Options, core_options
from moeq._parts import ExpertParts
from moeq._quantize import Formats
from moeq.torch import _FLOATS
from moeq.transformers._activation import find_activation
from moeq.transformers._adapters import problem_with
from moeq.transformers._held import has_norm
from moeq.transformers._layout import Layout
from moeq.transformers._modules import Site, find_sites

if TYPE_CHECKING:
    from typing_extensions import Unpack

Model = TypeVar("Model", bound=torch.nn.Module)


def _check(site: Site, formats: Formats) -> None:
    for problem in filter(None, map(problem_with, site.wrappers())):
        site.refuse(problem)
    layout = Layout.of(site.module)
    for name, tensor in (*site.module.named_parameters(), *site.module.named_buffers()):
        of_norm = has_norm(site.module) and name.startswith("post_expert_norm.")
        if name not in layout.names and (of_norm or _core.is_harmless_tensor(f".{name}")):
            continue
        if name not in layout.names or tensor.dtype not in _FLOATS:
            site.refuse(
                f"holds {name} as {tensor.dtype}; load a quantized model with moeq.transformers.from_pretrained"
            )
        if tensor.is_meta:
            site.refuse("is offloaded; load the model with moeq.transformers.from_pretrained")
    for name in sorted(set(layout.names) - dict(site.module.named_parameters()).keys()):
        site.refuse(f"has no parameter {name}")
    _, up, down = layout.views(site.module)
    assert up is not None and down is not None
    formats.check(hidden=up.shape[2], intermediate=down.shape[2])


class _Move:
    """One layer on its way. Until `finish`, `undo` gives the model back as it was."""

    def __init__(self, site: Site, formats: Formats, options: Options) -> None:
        self.site, self.held, self.activation = site, site.describe_weights(), find_activation(site)
        layout, module = self.held.layout, site.module

        def weights(tensor: Tensor | None, format: str | None) -> Any:
            if tensor is None:
                return None
            tensor = tensor.cpu() if tensor.stride(2) == 1 else tensor.cpu().contiguous()
            if format is None:
                return moeq.Weights(tensor, _FLOATS[tensor.dtype], tensor.shape)
            return moeq.quantize(tensor, format, threads=core_options(options).threads)

        biases = layout.views(module, "_bias") if layout.biased else [None] * 3
        try:
            self.parts = ExpertParts(
                list(map(weights, layout.views(module), formats)),
                [None if bias is None else bias.cpu() for bias in biases],
                self.activation or "silu",
                site.is_llama4,
                options,
            )
            self.experts = moeq.torch.Experts(self.parts.build())
        except ValueError as error:
            raise type(error)(f"{site.name}: {error}") from None

    def free_originals(self, uses: Counter[int]) -> None:
        """Those that `undo` can take back from moeq, bit for bit."""
        formats = {getattr(matrix, "format", None) for matrix in self.parts.matrices} - {None}
        on_host = self.experts.operator.device == "cpu" and self.parts.options.get("repack", True)
        for name in self.held.layout.matrices:
            tensor = getattr(self.site.module, name)
            plain = type(tensor.data) is Tensor and tensor.is_cpu and tensor.is_contiguous() and uses[id(tensor)] == 1
            if on_host and plain and formats == {_FLOATS[tensor.dtype]}:
                tensor.data = tensor.new_empty(0)

    def undo(self) -> None:
        for name in self.held.layout.matrices:
            tensor, shape = getattr(self.site.module, name), self.held.shapes[name]
            if tensor.shape != shape:
                tensor.data = self.held.layout.decode(self.experts.operator, name, shape, tensor.dtype)

    def finish(self) -> None:
        self.site.drop_weights(self.held)
        self.site.install(self.experts, self.parts, self.parts.nbytes, self.activation is not None)


def _check_memory(site: Site) -> None:
    """Or the system would end the process, and the model with it. No copy of a layer is larger than the layer."""
    needed, spare = sum(tensor.nbytes for tensor in site.module.parameters()), _core.spare_memory()
    if spare is not None and needed > spare:
        raise MemoryError(
            f"{site.name} needs up to {needed >> 20} MiB beside the model, and {spare >> 20} MiB are available: "
            "load it with moeq.transformers.from_pretrained, which never holds the originals"
        )


def move(sites: list[Site], formats: Formats, options: Options) -> None:
    """All of them, or none."""
    for site in sites:
        _check(site, formats)
    uses = Counter(id(tensor) for site in sites for tensor in site.module.parameters())
    moves: list[_Move] = []
    try:
        for site in tqdm(sites, desc="Quantizing experts" if any(formats) else "Packing experts"):
            _check_memory(site)
            moves.append(_Move(site, formats, options))
            moves[-1].free_originals(uses)
    except BaseException:
        while moves:
            moves.pop().undo()
        raise
    for one in moves:
        one.finish()


def accelerate(
    model: Model, format: str | None = None, *, down_format: str | None = None, **options: Unpack[Options]
) -> Model:
    """Move the model's routed experts to moeq, and free the originals. Returns the model.

    They are quantized if `format` is given; `down_format` is another for the down matrices. If it fails or is
    interrupted, the model is as it was.
    """
    core_options(options)
    move(find_sites(model), Formats.of(format, down_format), options)
    return model
