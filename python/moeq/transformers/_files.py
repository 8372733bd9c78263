"""Finding a model's files, and reading its settings."""

from __future__ import annotations

import errno
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors import safe_open

import moeq
from moeq.torch import _FLOATS


def locate(name: str | os.PathLike[str], gguf_file: str | None, hub: dict[str, Any], weights: bool = True) -> Path:
    """A folder or a GGUF file."""
    path = Path(name).expanduser()
    if not path.exists():
        if isinstance(name, os.PathLike) or path.is_absolute() or path.suffix == ".gguf" or name.startswith((".", "~")):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if gguf_file:  # with its other shards
            wanted, unwanted = [gguf_file, gguf_file.rpartition("-00001-of-")[0] + "-*-of-*.gguf"], []
        else:  # without the other copies of its weights that a release may have
            wanted, unwanted = ["*.safetensors"] if weights else [], ["*/*", "consolidated*"]
        path = Path(
            huggingface_hub.snapshot_download(name, allow_patterns=["*.json", *wanted], ignore_patterns=unwanted, **hub)
        )
    if gguf_file:
        return path / gguf_file
    return path.parent if path.suffix in (".json", ".safetensors") and path.is_file() else path


def _read_object(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise moeq.FileFormatError(f"{path}: {error}") from None
    if not isinstance(settings, dict):
        raise moeq.FileFormatError(f"{path}: must hold an object")
    return settings


def locate_base_model(path: Path, hub: dict[str, Any]) -> tuple[Path, Path | None]:
    """The model and its PEFT adapter. As in transformers, a folder with one has the model too, or names it."""
    if not (file := path / "adapter_config.json").is_file():
        return path, None
    if (path / "config.json").exists():
        return path, path
    if not isinstance(base := _read_object(file).get("base_model_name_or_path"), str) or not base:
        raise moeq.FileFormatError(f"{file}: has no base_model_name_or_path")
    return locate(base, None, {**hub, "revision": None}), path


def read_json(path: Path, reader: Any) -> Any:
    """From a clean copy, since transformers takes no byte-order mark."""
    settings = _read_object(path)
    if settings.get("model_type") == "kimi_k2":  # DeepSeek-V3 under another name, with a copy of its code
        settings["model_type"] = "deepseek_v3"
    settings.pop("auto_map", None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).write_text(json.dumps(settings))
        return reader.from_pretrained(folder)


def class_for(config: Any) -> Any:
    """The class that the files were saved from, or else the one that generates text."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise moeq.UnsupportedError(f"transformers has no class that generates text with a {type(config).__name__}")


def stored_dtype(config: Any, checkpoint: moeq.Checkpoint) -> Any:
    """The config's, or else that of the embeddings."""
    names = (name for name in checkpoint.tensor_names if name.endswith("embed_tokens.weight"))
    stored = [safe_open(checkpoint._core.file_of(name), "pt").get_slice(name).get_dtype().lower() for name in names]
    in_files = next((dtype for dtype, format in _FLOATS.items() if format in stored), torch.float32)
    return config.dtype or config.get_text_config(decoder=True).dtype or in_files
