"""Every tensor of a checkpoint but its routed experts, for transformers. Each is read only when it is asked for."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import safetensors
import torch
from torch import Tensor

import moeq
from moeq import _core

_ROUTED = re.compile(
    r"\.experts\.(?!e_score|post_expert_norm)|\.switch_mlp\.|\.moe\.(gate|up|down)_proj\.|\.block_sparse_moe\.(in|out)put_linear\.|_exps\.|\.ffn_(gate|up|down)\.\d+\."
)
_CODE_TYPES = ("F8_E4M3", "F4", "I8", "U8", "U32")
_OF_QUANTIZED = ("qweight", "qzeros", "weight_packed", "pre_quant_scale")
_OF_MLX = re.compile(r"\.switch_(mlp|glu)\.|\.experts\.gate_proj\.")
# For other families, its converter shifts norms, transposes convolutions or rearranges attention.
_UNCHANGED_BY_MLX = ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss")


@dataclass
class Lazy:
    """As much of a safetensors slice as transformers uses."""

    read: Callable[[], Tensor]
    was_read: bool = False

    def __getitem__(self, index: Any) -> Tensor:
        self.was_read = True
        return self.read()[index]


def _decode(checkpoint: moeq.Checkpoint, name: str) -> Tensor:
    weights = checkpoint.tensor(name)
    values = torch.from_numpy(weights.dequantize())
    checkpoint._core.release(weights._core)
    return values


def _refuse_experts(name: str) -> Tensor:
    raise moeq.UnsupportedError(f"tensor {name!r} has quantized experts in an arrangement that moeq does not know")


def read_tensor(checkpoint: moeq.Checkpoint, name: str) -> Tensor:
    """The mapping lasts only as long as the result, so the pages of one that is converted do not stay."""
    return safetensors.safe_open(checkpoint._core.file_of(name), "pt").get_tensor(name)  # type: ignore[no-any-return]


def _as_transformers_names(name: str) -> str:
    """Some trainers repeat a prefix at each save, and put it before the vision tower too."""
    return re.sub(r"(language_model\.)+(?=visual\.|language_model\.)", "", name)


def folder_tensors(checkpoint: moeq.Checkpoint, config: Any, skipped: str | None) -> dict[str, Lazy]:
    """Without the routed experts whose names start with `skipped`.

    A quantized matrix takes the place of all its module's parts, which the checkpoint then accounts for.
    """
    if config.model_type not in _UNCHANGED_BY_MLX and any(map(_OF_MLX.search, checkpoint.tensor_names)):
        raise moeq.UnsupportedError(
            f"MLX changes the other weights of {config.model_type}, so moeq reads only its experts, with Checkpoint"
        )
    opened = {path: safetensors.safe_open(path, "pt") for path in checkpoint.files}
    is_rotated = (checkpoint.files[0].parent / "hadamard_packing.json").exists()
    names = [n for n in checkpoint.tensor_names if skipped is None or not (n.startswith(skipped) and _ROUTED.search(n))]
    readers, decoded = {}, set()
    for name in names:
        module, _, part = name.rpartition(".")
        stored = opened[checkpoint._core.file_of(name)].get_slice(name)
        is_plain = not is_rotated and part not in _OF_QUANTIZED and stored.get_dtype() not in _CODE_TYPES
        if _ROUTED.search(name) and not is_plain:
            as_stored = f"{module}.weight" if part in _OF_QUANTIZED else name
            readers[as_stored] = partial(_refuse_experts, name)
        elif part in _OF_QUANTIZED or (part == "weight" and not is_plain and len(stored.get_shape()) == 2):
            decoded.add(module)
        else:
            readers[name] = partial(read_tensor, checkpoint, name)
    readers = {
        n: read for n, read in readers.items() if n.rpartition(".")[0] not in decoded or _core.stands_beside_matrix(n)
    }
    readers |= {f"{module}.weight": partial(_decode, checkpoint, f"{module}.weight") for module in decoded}
    return {_as_transformers_names(name): Lazy(read) for name, read in readers.items()}


def refuse_unread(tensors: dict[str, Lazy], model: Any, path: Path) -> None:
    """transformers passes over a tensor that its model has no place for. That is right only for a part that it does not
    load at all, such as a vision tower or a layer for later tokens."""

    def part_of(name: str) -> str:
        layer = re.match(r"(.*\.)?layers\.\d+\.", name)
        return layer[0] if layer else name[: name.rfind(".") + 1]

    parts = {part_of(name) for name, tensor in tensors.items() if tensor.was_read}
    loaded = tuple(part for part in parts if not any(other != part and other.startswith(part) for other in parts))
    for name, tensor in tensors.items():
        if tensor.was_read or not (name.startswith(loaded) or part_of(name) in parts) or _core.is_harmless_tensor(name):
            continue
        if any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ()):
            continue
        if not _core.is_harmless_if_zero(name) or tensor.read().float().any():
            raise moeq.UnsupportedError(f"{path}: tensor {name!r} has no place in {type(model).__name__}")


# The architectures whose conversion by llama.cpp is undone here, and whether it reorders the rows of Q and K.
_REORDERS_HEADS = {
    **dict.fromkeys(["llama", "granitemoe"], True),
    **dict.fromkeys(["qwen2moe", "qwen3moe", "olmoe", "gpt-oss", "glm4moe", "minimax-m2", "deepseek2"], False),
}
# By their ends, the names that the gguf package does not map.
_GGUF_NAMES = {
    "e_score_correction_bias": "exp_probs_b.bias",
    ".router.weight": "ffn_gate_inp.weight",
    ".sinks": "attn_sinks.weight",
}


class _GgufReader:
    def __init__(self, checkpoint: moeq.Checkpoint, config: Any) -> None:
        self.checkpoint, self.config, self.stored = checkpoint, config, set(checkpoint.tensor_names)
        architectures = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self.name_map = gguf.get_tensor_name_map(architectures[checkpoint.architecture], config.num_hidden_layers)

    def sources(self, name: str) -> list[str]:
        """The tensors that make up a parameter, if the file has them."""
        stored = self.name_map.get_name(name, (".weight", ".bias")) or ""
        block = "".join(re.findall(r"^model\.layers\.(\d+)", name))
        stored = next((f"blk.{block}.{own}" for end, own in _GGUF_NAMES.items() if name.endswith(end)), stored)
        if self.checkpoint.architecture in ("gpt-oss", "glm4moe"):
            stored = stored.replace("ffn_norm", "post_attention_norm")
        candidates = [[stored], [stored.replace("attn_kv_b", half) for half in ("attn_k_b", "attn_v_b")]]
        if "shared_mlp." in name:
            halves = ("gate", "up") if "input_linear" in name else ("down",)
            candidates = [[f"blk.{block}.ffn_{half}_shexp.weight" for half in halves]]
        return next((names for names in candidates if self.stored.issuperset(names)), [])

    def read(self, names: list[str], shape: torch.Size) -> Tensor:
        parts = [_decode(self.checkpoint, name) for name in names]
        if "attn_k_b" in names[0]:  # [heads, rank, key] and [heads, value, rank]
            parts = [torch.cat([parts[0].mT, parts[1]], 1).flatten(0, 1)]
        values = torch.cat(parts, -2) if len(parts) > 1 else parts[0]
        if [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
            raise ValueError(f"tensor {names[0]!r} has shape {list(values.shape)}, and the config gives {list(shape)}")
        values = values.reshape(shape)
        if _REORDERS_HEADS[self.checkpoint.architecture] and (found := re.search(r"attn_([qk])\.", names[0])):
            heads = self.config.num_attention_heads if found[1] == "q" else self.config.num_key_value_heads
            values = values.reshape(heads, -1, 2, *shape[1:]).transpose(1, 2).reshape(shape)
        return values

    def is_for_later_tokens(self, name: str) -> bool:
        found = re.match(r"blk\.(\d+)\.", name)
        return found is not None and int(found[1]) >= self.config.num_hidden_layers


def gguf_tensors(checkpoint: moeq.Checkpoint, model_class: Any, config: Any) -> dict[str, Lazy]:
    if checkpoint.architecture not in _REORDERS_HEADS:
        raise moeq.UnsupportedError(
            f"of a GGUF file of {checkpoint.architecture}, moeq gives transformers only the experts; "
            f"load the model's safetensors release, or a GGUF file of {', '.join(_REORDERS_HEADS)}"
        )
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in model_class(config).state_dict().items()}
    reader = _GgufReader(checkpoint, config)
    sources = {name: reader.sources(name) for name in shapes if not _ROUTED.search(name)}
    # The checkpoint accounts for whatever comes with a weight, such as its scale.
    weights = {name for names in sources.values() for name in names if name.endswith(".weight")}
    for name in sorted(reader.stored.difference(*sources.values())):
        of_weight = name.rpartition(".")[0] + ".weight" in weights and not _core.stands_beside_matrix(name)
        if not (of_weight or _ROUTED.search(name) or reader.is_for_later_tokens(name)):
            raise moeq.UnsupportedError(f"tensor {name!r} has no place in {model_class.__name__} with this config")
    return {name: Lazy(partial(reader.read, names, shapes[name])) for name, names in sources.items() if names}
