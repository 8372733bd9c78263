"""transformers' measures of a model, with the experts that moeq holds."""

import math
from typing import Any

from moeq.transformers._held import Held


def _held(model: Any) -> list[Held]:
    return [module.moeq_held for module in model.modules() if "moeq_held" in vars(module)]


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    others: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    return others + sum(
        math.prod(shape) for held in _held(model) for shape in held.shapes.values() if not only_trainable
    )


def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    """A cache that experts stream through counts once, with what it holds now."""
    others: int = type(model).get_memory_footprint(model, return_buffers)
    operators = (getattr(module.moeq, "operator", None) for module in model.modules() if "moeq_held" in vars(module))
    cached = max((stats.held_bytes for one in operators if one and (stats := one.cache_stats)), default=0)
    return others + sum(held.nbytes for held in _held(model)) + cached
