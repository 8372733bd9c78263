"""moeq's attention in place of PyTorch's, for the calls in which it is faster."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import moeq
from moeq._context import Options
from moeq.torch import _argument

IMPLEMENTATION = "moeq"
# With fewer cells, the call costs more than it saves.
_LEAST_CELLS = {torch.float32: 512, torch.float16: 128, torch.bfloat16: 128}
_CHANGE_SCORES = ("dropout", "softcap", "position_bias", "s_aux", "output_attentions")


class _Settings(dict[str, Any]):
    """A copy of the model shares the context."""

    def __deepcopy__(self, memo: object) -> _Settings:
        return self


def _is_for_moeq(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, keywords: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or not query.is_cpu or key.shape[2] < _LEAST_CELLS.get(key.dtype, sys.maxsize):
        return False
    if any(isinstance(given := keywords.get(name), Tensor) or given for name in _CHANGE_SCORES):
        return False
    is_plain_mask = mask is None or (mask.dtype == torch.bool and mask.shape[1:] == (1, query.shape[2], key.shape[2]))
    return (
        is_plain_mask and key.shape[1] == value.shape[1] and not any(one.requires_grad for one in (query, key, value))
    )


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, None]:
    """The three are [batch, heads, tokens or cells, size]."""
    if not _is_for_moeq(query, key, value, attention_mask, keywords):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **keywords)
    batch, heads, tokens, _ = query.shape
    is_causal = keywords.get("is_causal")
    causal = (
        attention_mask is None
        and tokens > 1
        and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    )
    if causal:  # from the first cell on, as into an empty cache of a fixed size
        key, value = key[:, :, :tokens], value[:, :, :tokens]
    attention = moeq.Attention(keywords.get("scaling"), **getattr(module, "moeq_attention", {}))
    y = query.new_empty((batch, tokens, heads, value.shape[3]))
    for row in range(batch):
        q, k, v = (_argument(tensor[row].transpose(0, 1), "cpu") for tensor in (query, key, value))
        mask = None if attention_mask is None else attention_mask[row % len(attention_mask), 0].numpy()
        attention(q, k, v, mask=mask, causal=causal, out=_argument(y[row], "cpu"))
    return y, None


AttentionInterface.register(IMPLEMENTATION, _forward)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def _init_continuous_batching(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """It takes only the implementations that it knows."""
    if model.config._attn_implementation == IMPLEMENTATION:
        model.set_attn_implementation("sdpa")
    return type(model).init_continuous_batching(model, *arguments, **keywords)


def use_attention(model: Any, options: Options) -> None:
    """Unless the model has PyTorch's by name in its code, as those with sparse attention do."""
    sources = {sys.modules[type(one).__module__] for one in model.modules()}
    own_code = "".join(inspect.getsource(one) for one in sources if one.__name__.startswith("transformers.models."))
    if model.config._attn_implementation != "sdpa" or '"sdpa"' in own_code or "mask_from_topk" in own_code:
        return
    context = options.get("context")
    own: Any = (
        {"context": context} if context is not None and context.device == "cpu" else {"threads": options.get("threads")}
    )
    if options.get("precision") == "f32":
        own["precision"] = "f32"
    settings = _Settings(own)
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.moeq_attention = settings
    model.set_attn_implementation(IMPLEMENTATION)
    model.init_continuous_batching = partial(_init_continuous_batching, model)
