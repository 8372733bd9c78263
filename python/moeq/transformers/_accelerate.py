"""Move the experts of a loaded model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from transformers.utils.logging import tqdm

import moeq
import moeq.torch
from moeq._context import Options, core_options
from moeq._quantize import Formats
from moeq.torch import _FLOATS
from moeq.transformers._activation import find_activation
from moeq.transformers._modules import Site, find_sites

if TYPE_CHECKING:
    from typing_extensions import Unpack

Model = TypeVar("Model", bound=torch.nn.Module)


def _tensors(site: Site, suffix: str = "") -> list[Tensor | None]:
    """Views of gate, up and down, or of their biases, with a row for each output."""
    module = site.module
    gated = getattr(module, "has_gate", True)
    first, down = (
        getattr(module, name + suffix).detach() for name in ("gate_up_proj" if gated else "up_proj", "down_proj")
    )
    first, down = (getattr(tensor, "to_local", tensor.detach)() for tensor in (first, down))
    if not suffix and (site.is_llama4 or module.is_transposed):
        first, down = first.mT, down.mT
    if not gated:
        return [None, first, down]
    halves = first.chunk(2, 1) if getattr(module, "is_concatenated", True) else (first[:, 0::2], first[:, 1::2])
    return [*halves, down]


def _check(site: Site, formats: Formats) -> moeq.Activation:
    if getattr(site.module, "has_post_expert_norm", False):
        site.refuse("has a norm after each expert, which moeq lacks")
    for name, tensor in site.module.named_parameters():
        if name.removesuffix("_bias") not in ("gate_up_proj", "up_proj", "down_proj") or tensor.dtype not in _FLOATS:
            site.refuse(
                f"holds {name} as {tensor.dtype}; load a quantized model with moeq.transformers.from_pretrained"
            )
        if tensor.is_meta:
            site.refuse("is offloaded; load the model with moeq.transformers.from_pretrained")
    _, up, down = _tensors(site)
    assert up is not None and down is not None
    formats.check(hidden=up.shape[2], intermediate=down.shape[2])
    return find_activation(site)


def _convert(site: Site, activation: moeq.Activation, formats: Formats, options: Options) -> moeq.Experts:
    def weights(tensor: Tensor | None, format: str | None) -> Any:
        if tensor is None:
            return None
        tensor = tensor.cpu() if tensor.stride(2) == 1 else tensor.cpu().contiguous()
        if format is None:
            return moeq.Weights(tensor, _FLOATS[tensor.dtype], tensor.shape)
        return moeq.quantize(tensor, format, threads=core_options(options).threads)

    gate, up, down = map(weights, _tensors(site), formats)
    biases = _tensors(site, "_bias") if getattr(site.module, "has_bias", False) else [None] * 3
    gate_bias, up_bias, down_bias = (None if bias is None else bias.cpu() for bias in biases)
    return moeq.Experts(
        gate,
        up,
        down,
        activation,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        weight_before_expert=site.is_llama4,
        **options,
    )


def accelerate(
    model: Model, format: str | None = None, *, down_format: str | None = None, **options: Unpack[Options]
) -> Model:
    """Move the model's routed experts to moeq, a layer at a time, and free the originals. Returns the model.

    They are quantized if `format` is given; `down_format` is another for the down matrices. Every layer is checked
    before any is changed.
    """
    core_options(options)
    formats, sites = Formats.of(format, down_format), find_sites(model)
    activations = [_check(site, formats) for site in sites]
    for site, activation in tqdm(list(zip(sites, activations, strict=True)), desc="Packing experts"):
        site.install(moeq.torch.Experts(_convert(site, activation, formats, options)))
    return model
