"""Load a model whose experts go from its files to moeq, without transformers ever holding them."""

from __future__ import annotations

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

import moeq
import moeq.distributed
import moeq.torch
from moeq._context import Options, core_options
from moeq._quantize import Formats
from moeq.transformers._modules import find_sites
from moeq.transformers._tensors import folder_tensors, gguf_tensors

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_MOEQ_KEYWORDS = tuple(Options.__annotations__)


@register_quantization_config("moeq")
class _Config(QuantizationConfigMixin):
    def __init__(self, **ignored: object) -> None:
        self.quant_method = "moeq"


@register_quantizer("moeq")
class _WithoutExperts(HfQuantizer):
    """transformers' hook for changing a model between building it and loading it."""

    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **ignored: object) -> None:
        for site in find_sites(model):
            site.drop_weights()


def _locate(name: str | os.PathLike[str], gguf_file: str | None, hub: dict[str, Any], weights: bool = True) -> Path:
    """A folder or a GGUF file."""
    path = Path(name).expanduser()
    if not path.exists():
        if isinstance(name, os.PathLike) or path.is_absolute() or path.suffix == ".gguf" or name.startswith((".", "~")):
            raise FileNotFoundError(2, "No such file or directory", str(path))
        # A GGUF file brings its other shards. Releases keep other copies of their weights in subfolders.
        wanted = [gguf_file.rpartition("-00001-of-")[0] + "-*-of-*.gguf", gguf_file] if gguf_file else ["*.safetensors"]
        unwanted = None if gguf_file else ["*/*", "consolidated*"]
        path = Path(
            huggingface_hub.snapshot_download(
                str(name), allow_patterns=["*.json", *wanted * weights], ignore_patterns=unwanted, **hub
            )
        )
    if gguf_file:
        return path / gguf_file
    return path.parent if path.suffix in (".json", ".safetensors") and path.is_file() else path


def _read_json(path: Path, reader: Any) -> Any:
    """From a clean copy, since transformers takes no byte-order mark."""
    try:
        settings = json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise moeq.FileFormatError(f"{path}: {error}") from None
    if settings.get("model_type") == "kimi_k2":  # DeepSeek-V3 under another name, with a copy of its code
        settings["model_type"] = "deepseek_v3"
    settings.pop("auto_map", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).write_text(json.dumps(settings))
        return reader.from_pretrained(folder)


def _read_config(given: Any, path: Path, checkpoint: moeq.Checkpoint, hub: dict[str, Any]) -> Any:
    """Without its quantization, which moeq undoes or runs."""
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    elif given is not None or path.is_dir():
        folder = path if given is None else _locate(given, None, {**hub, "revision": None}, weights=False)
        config = _read_json(folder / "config.json", transformers.AutoConfig)
    elif checkpoint.architecture in ("qwen2moe", "qwen3moe"):
        first = checkpoint.files[0]
        config = transformers.AutoConfig.from_pretrained(first.parent, gguf_file=first.name)
        # It leaves these at their defaults.
        config.vocab_size = checkpoint.tensor("token_embd.weight").shape[0]
        config.head_dim = checkpoint.tensor("blk.0.attn_q.weight").shape[0] // config.num_attention_heads
        if shared := checkpoint.weights(checkpoint.moe_layers[0]).shared_up:
            config.shared_expert_intermediate_size = shared.shape[0]
    else:
        raise moeq.UnsupportedError(
            f"transformers cannot take a config from a GGUF file of {checkpoint.architecture}: "
            "pass config= with the name or folder of the original model"
        )
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config


def _model_class(config: Any) -> Any:
    """The class that the files were saved from, or else the one that generates text."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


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
    """Load a model from the hub, a folder or a GGUF file. Its routed experts stay in the format that they are stored in.

    Experts that are stored as floats are quantized if `format` is given. Other quantized weights become `dtype`.
    With `process_group` each rank holds only its share of the experts. moeq's `Options` apply to the experts, and all
    other keywords go to transformers.
    """
    options: Any = {name: keywords.pop(name) for name in _MOEQ_KEYWORDS if name in keywords}
    hub = {name: keywords.pop(name) for name in _HUB_KEYWORDS if name in keywords}
    core_options(options)
    formats = Formats.of(format, down_format)
    path = _locate(name_or_path, gguf_file, hub)
    checkpoint = moeq.Checkpoint(path)
    for layer in checkpoint.moe_layers:
        source = checkpoint.weights(layer)
        formats.check_source(source.gate, source.up, source.down)

    config = _read_config(config, path, checkpoint, hub)
    model_class = _model_class(config)
    dtype = keywords.pop("torch_dtype", None) or dtype
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=folder_tensors(checkpoint) if path.is_dir() else gguf_tensors(checkpoint, model_class, config),
        dtype=config.dtype or torch.float32 if dtype in (None, "auto") else dtype,
        quantization_config=_Config(),
        output_loading_info=True,
        **keywords,
    )
    if report["missing_keys"]:
        raise moeq.FileFormatError(f"{path}: has no weights for {min(report['missing_keys'])!r}")
    model.config.name_or_path = model.name_or_path = str(name_or_path)
    if "generation_config" not in keywords and (path / "generation_config.json").exists():
        model.generation_config = _read_json(path / "generation_config.json", transformers.GenerationConfig)

    sites = find_sites(model)
    if [site.layer for site in sites] != checkpoint.moe_layers:
        raise ValueError(f"the config has experts in layers {[s.layer for s in sites]}, and {path} has other ones")
    options |= {"format": format, "down_format": down_format}
    for site in tqdm(sites, desc="Packing experts"):
        if process_group is None:
            site.install(moeq.torch.Experts(checkpoint.experts(site.layer, **options)))
        else:
            site.install(moeq.distributed.Experts.from_checkpoint(checkpoint, site.layer, process_group, **options))
    return model
