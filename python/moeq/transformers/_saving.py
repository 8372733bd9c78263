"""Save a model whose experts are in moeq. docs/pytorch.md has the folder's layout.

The files are written under new names, and one rename of config.json then switches from the old model to the new one.
"""

from __future__ import annotations

import fcntl
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils.logging import tqdm

import moeq
from moeq._arrays import FLOATS
from moeq._deferred import Deferred
from moeq.transformers._held import Held

METHOD = {"quant_method": "moeq", "version": 1}
MATRICES = ("gate", "up", "down")
IS_SAVING = ContextVar("moeq_is_saving", default=False)
"""Whether the experts are being written too, so that transformers may leave them out."""
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = re.compile(r"model(-[0-9a-f]{8})?(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_TABLES = ("zero_points", "biases", "group_index", "expert_scales", "input_scales")


def _to_torch(array: Any) -> Tensor:
    """Through bytes, since PyTorch does not take NumPy's narrow floats."""
    return torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(getattr(torch, array.dtype.name))


def _bank_tensors(experts: list[moeq.Weights], bias: Any) -> dict[str, Tensor]:
    first = experts[0]
    names = [name for name in (*(["scales"] if first.block else []), *_TABLES) if getattr(first, name) is not None]
    tensors = {name: _to_torch(np.stack([getattr(one, name) for one in experts])) for name in names}
    if bias is not None:
        tensors["bias"] = torch.as_tensor(bias).float().contiguous().clone()
    header = torch.tensor([*(first.block or (0, 0)), first.hadamard_block, len(tensors)], device="cpu")
    return {**tensors, "header": header, first.format: _to_torch(np.stack([one.data for one in experts]))}


def _quantized_tensors(module: Any) -> dict[str, Tensor]:
    operator, parts = module.moeq.operator, module.moeq_held.parts
    banks = zip(*(operator.export(number)[0] for number in range(operator.num_experts)), strict=True)
    # transformers alone would draw missing experts at random. A parameter of the wrong shape makes it refuse.
    tensors = {"down_proj": torch.empty(0, device="cpu")}
    for name, bank, bias in zip(MATRICES, banks, parts.biases, strict=True):
        if bank[0] is not None:
            tensors |= {f"{name}.{key}": tensor for key, tensor in _bank_tensors(list(bank), bias).items()}
    return tensors


def _float_tensors(module: Any) -> dict[str, Tensor]:
    return {name: entry.read() for name, entry in module.moeq_held.entries(module)}


def _is_quantized(module: Any) -> bool:
    """Or is otherwise more than plain floats."""
    held: Held = module.moeq_held
    if held.parts is None or math.prod(held.parts.matrices[2].shape) != math.prod(held.shapes["down_proj"]):
        raise moeq.UnsupportedError(
            "this model's experts are spread over processes: save it from one that has them all"
        )
    return any(
        one.format not in FLOATS or one.hadamard_block or one.input_scales is not None or one.expert_scales is not None
        for one in module.moeq.operator.export(0)[0]
        if one is not None
    )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Or two saves would delete each other's files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _publish(file: Path, target: Path) -> None:
    _sync(file)
    file.replace(target)
    _sync(target.parent)


def without_experts(model: Any) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if not isinstance(tensor, Deferred)}


def _write_weights(model: Any, modules: dict[str, Any], quantized: bool, staging: Path, keywords: Any) -> list[Path]:
    """With the config and whatever else transformers writes."""
    mark = IS_SAVING.set(True)
    try:
        type(model).save_pretrained(
            model, staging, state_dict=without_experts(model), save_original_format=False, **keywords
        )
    finally:
        IS_SAVING.reset(mark)
    files = sorted(staging.glob("*.safetensors"))
    for number, (prefix, module) in enumerate(tqdm(modules.items(), desc="Writing experts")):
        tensors = _quantized_tensors(module) if quantized else _float_tensors(module)
        files.append(staging / f"experts-{number}")
        save_file({f"{prefix}.{name}": tensor for name, tensor in tensors.items()}, files[-1], {"format": "pt"})
    return files


def _switch(files: list[Path], config: dict[str, Any], staging: Path, folder: Path) -> None:
    def write(name: str, settings: dict[str, Any]) -> None:
        (staging / name).write_text(json.dumps(settings, indent=2) + "\n")
        _publish(staging / name, folder / name)

    stem = f"model-{os.urandom(4).hex()}"
    names = [f"{stem}-{number + 1:05}-of-{len(files):05}.safetensors" for number in range(len(files))]
    index: Any = {"metadata": {"total_size": sum(file.stat().st_size for file in files)}, "weight_map": {}}
    for file, name in zip(files, names, strict=True):
        index["weight_map"] |= dict.fromkeys(safe_open(file, "pt").keys(), name)
        shutil.copymode(staging / "config.json", file)  # safetensors writes for the owner alone
        _publish(file, folder / name)
    own_index = f"{stem}.safetensors.index.json"
    write(own_index, index)
    write("config.json", {**config, "transformers_weights": own_index})
    # The new model is in place. What follows gives its index the usual name.
    for old in folder.iterdir():
        if _WEIGHT_FILES.fullmatch(old.name) and not old.name.startswith(stem):
            old.unlink()
    write(_INDEX, index)
    write("config.json", config)
    (folder / own_index).unlink()


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **keywords: Any
) -> None:
    if model._hf_peft_config_loaded:  # then transformers saves the adapter alone
        return type(model).save_pretrained(model, save_directory, is_main_process, **keywords)  # type: ignore[no-any-return]
    for name in ("push_to_hub", "variant", "state_dict", "save_original_format"):
        if keywords.pop(name, None):
            raise moeq.UnsupportedError(f"{name} is not supported for a model whose experts are in moeq")
    modules = {name: module for name, module in model.named_modules() if "moeq_held" in vars(module)}
    quantized = any([_is_quantized(module) for module in modules.values()])
    if any(".base_layer" in name for name in modules) or (
        quantized and any(m.moeq_held.merged for m in modules.values())
    ):
        raise moeq.UnsupportedError(
            "quantized or wrapped experts cannot be saved with an adapter in them: save that apart"
        )
    folder = Path(save_directory).expanduser()
    for name in (
        "hadamard_packing.json",
        "hf_quant_config.json",
        "quantize_config.json",
        "quant_config.json",
        "adapter_config.json",
    ):
        if (folder / name).exists():
            raise FileExistsError(f"{folder / name} would change what the saved weights mean: choose another folder")
    source, left_out = getattr(model, "moeq_left_out", (None, None))
    if source == folder.resolve():
        raise FileExistsError(f"{folder} has tensors that were not loaded, such as {left_out!r}: choose another folder")
    if not is_main_process or (torch.distributed.is_initialized() and torch.distributed.get_rank() != 0):
        return None
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder), tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as place:
        staging = Path(place)
        files = _write_weights(model, modules, quantized, staging, keywords)
        config = json.loads((staging / "config.json").read_text())
        for name in ("quantization_config", "transformers_weights"):
            config.pop(name, None)
        _switch(files, config | ({"quantization_config": METHOD} if quantized else {}), staging, folder)
        for other in staging.glob("*.json"):
            if other.name != _INDEX:
                _publish(other, folder / other.name)
    return None
