"""Where a transformers model keeps its routed experts, and how moeq takes their place."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

import moeq
import moeq.torch
from moeq._parts import ExpertParts
from moeq.transformers import _adapters, _saving, _sizes
from moeq.transformers._held import Held, add_entries, check_entries, has_norm, sum_slots
from moeq.transformers._layout import Layout

_IMPLEMENTATION = "moeq"


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    # Under transformers' own expert parallelism, the id after the last is an expert of another rank.
    if getattr(module, "_is_expert_parallel", False):
        top_k_index = top_k_index.masked_fill(top_k_index == module.moeq.num_experts, -1)
    held: Held = module.moeq_held
    if held.merged or held.active or not held.fused:
        return held.run_apart(module, hidden_states, top_k_index, top_k_weights)
    if has_norm(module):
        slots, tokens = top_k_index.reshape(-1, 1), hidden_states.float().repeat_interleave(top_k_index.shape[1], 0)
        outputs = module.moeq(tokens, slots, torch.ones_like(slots, dtype=torch.float32))
        return sum_slots(module, outputs, top_k_index, top_k_weights).to(hidden_states.dtype)
    y: Tensor = module.moeq(hidden_states, top_k_index, top_k_weights)
    return y


ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _forward)


class Llama4Block(torch.nn.Module):
    """Llama 4 has no hook, and its block gives every token to every expert."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.top_k, self.router, self.shared_expert = block.top_k, block.router, block.shared_expert
        self.experts = block.experts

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
        return next((int(part) for part in self.name.split(".") if part.isdigit()), -1)

    @property
    def tower(self) -> str:
        """Its name, up to the layer's number."""
        return re.split(r"(?<=\.)\d+\.", self.name)[0]

    def refuse(self, reason: str) -> NoReturn:
        raise moeq.UnsupportedError(f"{self.name} ({type(self.module).__name__}) {reason}")

    def ancestors(self) -> list[tuple[str, Any]]:
        """By name, from the nearest."""
        path = self.name.split(".")
        names = (".".join(path[:depth]) for depth in reversed(range(len(path))))
        return [(name, self.model.get_submodule(name)) for name in names]

    def wrappers(self) -> list[Any]:
        """PEFT's."""
        return [module for _, module in self.ancestors()[: self.name.count("base_layer")]]

    def describe_weights(self) -> Held:
        layout = Layout.of(self.module)
        shapes = {name: tensor.shape for name, tensor in self.module.named_parameters() if name in layout.names}
        return Held(layout, shapes, self.module.down_proj.dtype, None)

    def drop_weights(self, held: Held) -> None:
        """Empty tensors stay, which are not parameters, since the model's initialization writes to them."""
        self.module.moeq_held = held
        for name in held.shapes:
            delattr(self.module, name)
            setattr(self.module, name, torch.empty(0, device="cpu"))

    def install(self, experts: torch.nn.Module, parts: ExpertParts | None, nbytes: int, fused: bool) -> None:
        """After `drop_weights`."""
        module, held = self.module, self.module.moeq_held
        module.moeq, held.parts, held.nbytes, held.fused = experts, parts, nbytes, fused
        module.register_state_dict_post_hook(add_entries)
        module.register_load_state_dict_pre_hook(check_entries)
        module.named_parameters = MethodType(_adapters.named_parameters, module)
        _adapters.watch_for_wrappers()
        for wrapper in self.wrappers():
            _adapters.take_over(wrapper)
        for _, owner in self.ancestors():
            if isinstance(owner, PreTrainedModel):
                for method in (_saving.save_pretrained, _sizes.num_parameters, _sizes.get_memory_footprint):
                    setattr(owner, method.__name__, partial(method, owner))
        if self.is_llama4:
            module.forward = MethodType(_forward, module)
            name, block = next(named for named in self.ancestors() if hasattr(named[1], "shared_expert"))
            self.model.set_submodule(name, Llama4Block(block))
            return
        # A config of its own: others may share the model's, or change the implementation in it.
        module.config = copy.deepcopy(module.config)
        module.config._experts_implementation = _IMPLEMENTATION


def find_sites(model: torch.nn.Module) -> list[Site]:
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"model must be a transformers model, not {type(model).__name__}")
    if any(isinstance(module, moeq.torch._RoutedModule) for module in model.modules()):
        raise ValueError("this model's experts are in moeq already")
    sites = [
        Site(model, name, module)
        for name, module in model.named_modules()
        if isinstance(module, Llama4TextExperts) or hasattr(type(module), "_apply_gate")
    ]
    if not sites:
        raise moeq.UnsupportedError(
            f"{type(model).__name__} has no experts that use transformers' hook for them. If they are quantized, or "
            "the model has its own code, load it with moeq.transformers.from_pretrained"
        )
    return sites
