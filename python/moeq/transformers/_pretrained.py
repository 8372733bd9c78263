"""Load a model whose experts go from its files to moeq, without transformers ever holding them."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

import moeq
import moeq.distributed
import moeq.torch
from moeq import _core
from moeq._context import Options, core_options
from moeq._quantize import Formats
from moeq.transformers._accelerate import move
from moeq.transformers._activation import find_activation
from moeq.transformers._attention import use_attention
from moeq.transformers._files import class_for, locate, locate_base_model, read_json, stored_dtype
from moeq.transformers._gguf_config import config_in_gguf
from moeq.transformers._modules import Site, find_sites
from moeq.transformers._saving import IS_SAVING, without_experts
from moeq.transformers._sources import check_shapes, is_saved_by_moeq, saved_parts, served_layers
from moeq.transformers._tensors import folder_tensors, gguf_tensors, refuse_unread

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_MOEQ_KEYWORDS = tuple(Options.__annotations__)
_REFUSED_KEYWORDS = {
    **dict.fromkeys(["device_mesh", "distributed_config", "tp_plan", "tp_size"], "use process_group"),
    **dict.fromkeys(["subfolder", "variant"], "give a folder with just those files"),
    "quantization_config": "use format",
}


@register_quantization_config("moeq")
class _Config(QuantizationConfigMixin):
    def __init__(self, from_files: list[str] | None = None, **ignored: object) -> None:
        self.quant_method, self.from_files = "moeq", from_files  # type: ignore[assignment]


@register_quantizer("moeq")
class _WithoutExperts(HfQuantizer):
    """transformers' hook for changing a model between building it and loading it."""

    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return IS_SAVING.get()

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        return without_experts(model), {}

    def _process_model_before_weight_loading(self, model: Any, **ignored: object) -> None:
        if (from_files := self.quantization_config.from_files) is None:  # type: ignore[attr-defined]
            raise moeq.UnsupportedError("moeq saved this model: load it with moeq.transformers.from_pretrained")
        for site in find_sites(model):
            if site.name in from_files:
                site.drop_weights(site.describe_weights())
        # Selection biases differ by less than bf16 can tell. MiniMax's router follows its weights' type.
        exact = {"e_score_correction_bias", *(["mlp.gate.weight"] if model.config.model_type == "minimax_m2" else [])}
        model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *exact}


def _sites_from_files(checkpoint: moeq.Checkpoint, model_class: Any, config: Any, formats: Formats) -> dict[str, bool]:
    """By their names, with whether each is one of the checkpoint's layers."""
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config))
    sites = find_sites(model)
    layers = served_layers(checkpoint, model, sites)
    for site in layers if any(formats) or not checkpoint._core.knows_family else ():
        try:
            source = checkpoint.weights(site.layer)
        except moeq.UnsupportedError:
            if checkpoint._core.knows_family:
                raise
            layers = []  # transformers may know them, if they are floats
            break
        formats.check_source(source.gate, source.up, source.down)
    others = dict.fromkeys((site.name for site in sites), False) if is_saved_by_moeq(checkpoint) else {}
    return others | {site.name: True for site in layers}


def _install(
    site: Site, is_layer: bool, checkpoint: moeq.Checkpoint, formats: Formats, group: Any, options: Any
) -> None:
    found = find_activation(site)  # which `config` or a keyword may have changed
    activation = found or "silu"
    if group is not None:
        if found is None:
            site.refuse("has an activation that moeq lacks, and cannot be spread over processes")
        source = checkpoint.weights(site.layer)
        check_shapes(site, source.gate, source.up)
        count, _, hidden = source.up.shape
        own = list(moeq.distributed.share(count, group))
        local = checkpoint._read_experts(site.layer, formats, own, activation, options) if own else None
        spread = moeq.distributed.Experts(local.build() if local else None, count, hidden, group)
        return site.install(spread, None, local.nbytes if local else 0, fused=True)
    if is_layer:
        parts = checkpoint._read_experts(site.layer, formats, None, activation, options)
    else:
        parts = saved_parts(checkpoint, site, formats, activation, options)
    check_shapes(site, *parts.matrices[:2])
    return site.install(moeq.torch.Experts(parts.build()), parts, parts.nbytes, found is not None)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    format: str | None = None,
    *,
    down_format: str | None = None,
    gguf_file: str | None = None,
    config: Any = None,
    dtype: torch.dtype | str | None = None,
    process_group: torch.distributed.ProcessGroup | None = None,
    **keywords: Any,
) -> Any:
    """Load a model from the hub, a folder or a GGUF file. Its routed experts stay in their stored format.

    Experts that are stored as floats are quantized if `format` is given. Other quantized weights become `dtype`.
    With `process_group` each rank holds only its share of the experts. moeq's `Options` apply to the experts, and all
    other keywords go to transformers.
    """
    for name in _REFUSED_KEYWORDS.keys() & keywords.keys():
        if keywords.pop(name):
            raise moeq.UnsupportedError(f"{name} is not supported: {_REFUSED_KEYWORDS[name]}")
    options: Any = {name: keywords.pop(name) for name in _MOEQ_KEYWORDS if name in keywords}
    hub = {name: keywords.pop(name) for name in _HUB_KEYWORDS if name in keywords}
    dtype = keywords.pop("torch_dtype", None) or dtype
    core_options(options)
    formats = Formats.of(format, down_format)
    path, adapter = locate_base_model(locate(name_or_path, gguf_file, hub), hub)
    checkpoint = moeq.Checkpoint(path, experts_only=True)

    settings = path if path.is_dir() else path.parent
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    elif config is None and not path.is_dir():
        config = config_in_gguf(checkpoint)
    else:
        settings = settings if config is None else locate(config, None, {**hub, "revision": None}, weights=False)
        config = read_json(settings / "config.json", transformers.AutoConfig)
    config.update({name: keywords.pop(name) for name in keywords.keys() & config.to_dict().keys()})
    for part in (config, config.get_text_config(decoder=True)):
        for name in ("quantization_config", "quantization", "transformers_weights"):  # which moeq undoes or runs
            vars(part).pop(name, None)

    model_class = class_for(config)
    from_files = _sites_from_files(checkpoint, model_class, config, formats)
    skipped = ("" if is_saved_by_moeq(checkpoint) else checkpoint._core.layer_prefix) if from_files else None
    tensors = (
        folder_tensors(checkpoint, config, skipped) if path.is_dir() else gguf_tensors(checkpoint, model_class, config)
    )
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(tensors),
        dtype=stored_dtype(config, checkpoint) if dtype in (None, "auto") else dtype,
        quantization_config=_Config(list(from_files)),
        output_loading_info=True,
        **keywords,
    )
    if report["missing_keys"]:
        raise moeq.FileFormatError(f"{path}: has no weights for {min(report['missing_keys'])!r}")
    refuse_unread(tensors, model, path)
    for name, tensor in tensors.items():
        if not tensor.was_read and not _core.is_harmless_tensor(name) and not _core.is_harmless_if_zero(name):
            model.moeq_left_out = path.resolve(), name  # so that a save does not overwrite their only copy
    model.config.name_or_path = model.name_or_path = str(name_or_path)
    if "generation_config" not in keywords and (file := settings / "generation_config.json").exists():
        model.generation_config = read_json(file, transformers.GenerationConfig)

    sites = find_sites(model)
    loaded = [site for site in sites if site.name not in from_files]
    if process_group is not None and (loaded or not all(from_files.values())):
        raise moeq.UnsupportedError(f"{path}: has experts that a rank cannot read its share of")
    for site in tqdm(
        [site for site in sites if site not in loaded], desc="Quantizing experts" if any(formats) else "Packing experts"
    ):
        _install(site, from_files[site.name], checkpoint, formats, process_group, options)
    if loaded:
        move(loaded, formats, options)
    if "attn_implementation" not in keywords:
        use_attention(model, options)
    if adapter is not None:
        model.load_adapter(str(adapter))
    return model
