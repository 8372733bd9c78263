"""Which of a model's experts come straight from its files. transformers loads the others, as floats."""

from __future__ import annotations

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

import moeq
from moeq._context import Options
from moeq._parts import ExpertParts
from moeq._quantize import Formats
from moeq.transformers._layout import Layout
from moeq.transformers._modules import Site
from moeq.transformers._saving import MATRICES
from moeq.transformers._tensors import read_tensor

_STACKING = {"MergeModulelist", "Concatenate", "Transpose"}
_GATE_FIRST = re.compile(r"gate_proj|gate_up_proj|down_proj|up_proj|w1|w2")


def is_saved_by_moeq(checkpoint: moeq.Checkpoint) -> bool:
    return any(name.endswith(".up.header") for name in checkpoint.tensor_names)


def _is_stored_plainly(model: Any, site: Site) -> bool:
    """For a family that moeq does not know: whether transformers takes the tensors to mean what their names say."""
    layout = Layout.of(site.module)
    for change in get_model_conversion_mapping(model):
        if any(re.search(r"experts\\?\.(gate_up|up|down)_proj", name) for name in change.target_patterns):
            operations = {type(operation).__name__ for operation in getattr(change, "operations", ())}
            first = change.source_patterns[0]
            up_first = len(change.source_patterns) > 1 and "up_proj" in first
            if not operations <= _STACKING or not _GATE_FIRST.search(first) or up_first:
                return False
    return layout.concatenated and not layout.biased


def check_shapes(site: Site, gate: Any, up: Any) -> None:
    layout = Layout.of(site.module)
    experts, *sides = site.module.moeq_held.shapes["down_proj"]
    wanted = (experts, *(sides if layout.transposed else sides[::-1]))
    if up.shape != wanted or (gate is not None) != layout.gated:
        raise moeq.FileFormatError(
            f"the files have experts of {up.shape}, {'without' if gate is None else 'with'} a gate, for {site.name}, "
            f"and the config gives {wanted}"
        )


def served_layers(checkpoint: moeq.Checkpoint, model: Any, sites: list[Site]) -> list[Site]:
    """The sites that are the checkpoint's layers. `model` has no weights yet."""
    towers = {site.tower for site in sites}
    own = [site for site in sites if len(towers) == 1 or site.tower.endswith(checkpoint._core.layer_prefix)]
    is_known = checkpoint._core.knows_family
    if [site.layer for site in own] != checkpoint.moe_layers:
        if is_known and len(towers) == 1:
            raise ValueError(
                f"the config has experts in layers {[site.layer for site in own]}, and the files have other ones"
            )
        return []
    if is_known or is_saved_by_moeq(checkpoint):
        return own
    return own if all(_is_stored_plainly(model, site) for site in own[:1]) else []


def saved_parts(
    checkpoint: moeq.Checkpoint, site: Site, formats: Formats, activation: Any, options: Options
) -> ExpertParts:
    """Of a folder that moeq saved, for a site that is none of the checkpoint's layers."""
    names = [f"{site.name}.{matrix}" for matrix in MATRICES]
    stored = set(checkpoint.tensor_names)
    banks: Any = [
        checkpoint.tensor(name) if name.endswith(("up", "down")) or f"{name}.header" in stored else None
        for name in names
    ]
    formats.check_source(*banks)
    return ExpertParts(
        banks,
        [read_tensor(checkpoint, f"{name}.bias") if f"{name}.bias" in stored else None for name in names],
        activation,
        site.is_llama4,
        options,
    )
