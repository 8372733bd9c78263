"""Where a transformers model keeps its routed experts, and how moeq takes their place."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

import moeq
import moeq.torch

_IMPLEMENTATION = "moeq"


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # Under transformers' own expert parallelism, the id after the last is an expert of another rank.
    if getattr(module, "_is_expert_parallel", False):
        top_k_index = top_k_index.masked_fill(top_k_index == module.moeq.num_experts, -1)
    y: Tensor = module.moeq(hidden_states, top_k_index, top_k_weights)
    return y


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)


class Llama4Block(torch.nn.Module):
    """Llama 4 has no hook, and its block gives every token to every expert."""

    def __init__(self, block: Any, experts: torch.nn.Module) -> None:
        super().__init__()
        self.top_k, self.router, self.shared_expert = block.top_k, block.router, block.shared_expert
        self.experts = experts

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k).indices
        return self.shared_expert(x) + self.experts(x, ids, scores.gather(1, ids)), logits


@dataclass(frozen=True)
class Site:
    """One layer's routed experts."""

    model: Any
    name: str
    module: Any

    @property
    def is_llama4(self) -> bool:
        return isinstance(self.module, Llama4TextExperts)

    @property
    def layer(self) -> int:
        return next(int(part) for part in self.name.split(".") if part.isdigit())

    def refuse(self, reason: str) -> NoReturn:
        raise moeq.UnsupportedError(f"{self.name} ({type(self.module).__name__}) {reason}")

    def drop_weights(self) -> None:
        """Empty tensors stay, which are not parameters, since the model's initialization writes to them."""
        for name, _ in list(self.module.named_parameters(recurse=False)):
            delattr(self.module, name)
            setattr(self.module, name, torch.empty(0, device="cpu"))

    def install(self, experts: torch.nn.Module) -> None:
        self.drop_weights()
        path = self.name.split(".")
        for depth in range(len(path)):
            if hasattr(owner := self.model.get_submodule(".".join(path[:depth])), "save_pretrained"):
                owner.save_pretrained = _refuse_to_save
        if self.is_llama4:
            name = self.name.rpartition(".")[0]
            self.model.set_submodule(name, Llama4Block(self.model.get_submodule(name), experts))
            return
        self.module.moeq = experts
        # A config of its own: others may share the model's, or change the implementation in it.
        self.module.config = copy.deepcopy(self.module.config)
        self.module.config._experts_implementation = _IMPLEMENTATION


def _refuse_to_save(*arguments: object, **keywords: object) -> NoReturn:
    raise moeq.UnsupportedError("this model's experts are in moeq, and would be missing from the saved files")


def find_sites(model: torch.nn.Module) -> list[Site]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a transformers model, not {type(model).__name__}")
    if any(isinstance(module, moeq.torch._RoutedModule) for module in model.modules()):
        raise ValueError("this model's experts are in moeq already")
    sites = [
        Site(model, name, module)
        for name, module in model.named_modules()
        if isinstance(module, Llama4TextExperts) or hasattr(module, "_apply_gate")
    ]
    if not sites:
        raise moeq.UnsupportedError(
            f"{type(model).__name__} has no experts that use transformers' hook for them. If they are quantized, or "
            "the model has its own code, load it with moeq.transformers.from_pretrained"
        )
    return sites
