"""A transformers config from a GGUF file's keys. A key that could change the model is used, or refuses the load."""

from __future__ import annotations

from typing import Any

import transformers

import moeq
from moeq import _core

# After the architecture's name.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.clamp_kqv": "clip_qkv",
    "attention.scale": "attention_multiplier",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "leading_dense_block_count": "first_k_dense_replace",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}
# The tensors tell the same.
_FOLLOW_FROM_TENSORS = (
    "vocab_size",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.key_length",
    "attention.value_length",
    "attention.key_length_mla",
    "attention.value_length_mla",
)
_USUAL = {"attention.causal": 1, "rope.scaling.finetuned": 0}
# The model_type, and its name for the number of experts.
_TYPES = {
    "llama": ("mixtral", "num_local_experts"),
    "granitemoe": ("granitemoe", "num_local_experts"),
    "olmoe": ("olmoe", "num_experts"),
    "qwen2moe": ("qwen2_moe", "num_experts"),
    "qwen3moe": ("qwen3_moe", "num_experts"),
    "gpt-oss": ("gpt_oss", "num_local_experts"),
    "glm4moe": ("glm4_moe", "n_routed_experts"),
    "minimax-m2": ("minimax_m2", "num_local_experts"),
    "deepseek2": ("deepseek_v3", "n_routed_experts"),
}


class _Reader:
    def __init__(self, checkpoint: moeq.Checkpoint) -> None:
        self.checkpoint, self.architecture = checkpoint, checkpoint.architecture
        self.tensors, self.all_keys = set(checkpoint.tensor_names), _core.gguf_keys(checkpoint.files[0])
        start = self.architecture + "."
        self.keys: Any = {name.removeprefix(start): v for name, v in self.all_keys.items() if name.startswith(start)}
        self.block = f"blk.{checkpoint.moe_layers[0]}."

    def refuse(self, what: str) -> Any:
        raise moeq.UnsupportedError(
            f"moeq cannot make a config from {what} of this GGUF file: "
            "pass config= with the name or folder of the original model"
        )

    def take(self, names: dict[str, str]) -> dict[str, Any]:
        return {names[key]: self.keys.pop(key) for key in names if self.keys.get(key) is not None}

    def shape(self, name: str) -> tuple[int, ...]:
        return self.checkpoint.tensor(f"{self.block}{name}.weight").shape

    def has(self, name: str) -> bool:
        return self.block + name in self.tensors

    def rope(self) -> dict[str, Any]:
        kind = self.keys.pop(
            "rope.scaling.type", b"none" if self.keys.get("rope.scaling.factor") in (None, 0, 1) else b"linear"
        )
        if kind not in (b"none", b"linear", b"yarn"):
            self.refuse("the scaling of RoPE")
        rope = {
            "rope_type": "default" if kind == b"none" else kind.decode(),
            "rope_theta": 10000.0,
            **self.take(_ROPE_KEYS),
        }
        if self.architecture == "deepseek2" and (tenth := self.keys.pop("rope.scaling.yarn_log_multiplier", None)):
            rope |= dict.fromkeys(["mscale", "mscale_all_dim"], 10 * tenth)  # as llama.cpp takes them
        if kind == b"yarn":
            rope["truncate"] = bool(rope.get("truncate", self.architecture != "gpt-oss"))
        return rope

    def add_latent_attention(self, settings: dict[str, Any]) -> None:
        heads, rotated = settings["num_attention_heads"], self.keys.pop("rope.dimension_count")
        settings |= {
            "num_key_value_heads": heads,
            "q_lora_rank": settings.get("q_lora_rank") or None,
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": self.shape("attn_q_b" if self.has("attn_q_b.weight") else "attn_q")[0] // heads
            - rotated,
            "v_head_dim": self.shape("attn_output")[1] // heads,
        }

    def add_attention(self, settings: dict[str, Any]) -> None:
        size = self.shape("attn_q")[0] // settings["num_attention_heads"]
        settings["head_dim"] = size
        if (rotated := self.keys.pop("rope.dimension_count", size)) != size or self.architecture == "glm4moe":
            settings["partial_rotary_factor"] = settings["rope_parameters"]["partial_rotary_factor"] = rotated / size
        settings |= {"attention_bias": self.has("attn_q.bias"), "use_qk_norm": self.has("attn_q_norm.weight")}

    def add_routing(self, model_type: str, settings: dict[str, Any]) -> str:
        normalizes = bool(self.keys.pop("expert_weights_norm", self.architecture == "qwen3moe"))
        gating = self.keys.pop("expert_gating_func", None)
        settings["norm_topk_prob"] = normalizes
        if model_type in ("glm4_moe", "deepseek_v3"):
            for name, usual in {
                "n_group": 1,
                "topk_group": 1,
                "routed_scaling_factor": 1.0,
                "first_k_dense_replace": 0,
            }.items():
                settings.setdefault(name, usual)
        if model_type == "deepseek_v3" and not self.has("exp_probs_b.bias"):
            model_type = "deepseek_v2"
            settings["topk_method"] = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
        if gating not in (None, 2 if self.has("exp_probs_b.bias") else 1) or (
            model_type == "deepseek_v2" and normalizes
        ):
            self.refuse("the routing")
        return model_type

    def config(self) -> Any:
        if self.architecture not in _TYPES:
            self.refuse(f"the architecture, {self.architecture!r},")
        model_type, experts_key = _TYPES[self.architecture]
        settings = self.take({**_KEYS, "expert_count": experts_key})
        settings["num_hidden_layers"] = self.keys.pop("block_count") - max(self.keys.pop("nextn_predict_layers", 0), 0)
        if settings["num_attention_heads"] < 1:
            self.refuse("the number of heads")
        settings["vocab_size"] = self.checkpoint.tensor("token_embd.weight").shape[0]
        settings["tie_word_embeddings"] = "output.weight" not in self.tensors
        settings["rope_parameters"] = self.rope()
        for name, key in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
            settings[f"{name}_token_id"] = self.all_keys.get(f"tokenizer.ggml.{key}_token_id")
        inner = self.checkpoint.weights(self.checkpoint.moe_layers[0]).up.shape[1]
        settings[
            "intermediate_size"
            if experts_key == "num_local_experts" or model_type == "olmoe"
            else "moe_intermediate_size"
        ] = inner
        if self.has("ffn_up_shexp.weight") and model_type in ("granitemoe", "qwen2_moe"):
            is_granite = model_type == "granitemoe"
            model_type = "granitemoeshared" if is_granite else model_type
            settings["shared_intermediate_size" if is_granite else "shared_expert_intermediate_size"] = self.shape(
                "ffn_up_shexp"
            )[0]
        if model_type.startswith("qwen"):
            settings["mlp_only_layers"] = sorted(
                set(range(settings["num_hidden_layers"])) - set(self.checkpoint.moe_layers)
            )
        self.add_latent_attention(settings) if self.architecture == "deepseek2" else self.add_attention(settings)
        model_type = self.add_routing(model_type, settings)
        for key in sorted(self.keys.keys() - _FOLLOW_FROM_TENSORS):
            if self.keys[key] != _USUAL.get(key, ...):
                self.refuse(f"the key {key!r}")
        return transformers.AutoConfig.for_model(model_type, **settings)


def config_in_gguf(checkpoint: moeq.Checkpoint) -> Any:
    reader = _Reader(checkpoint)
    try:
        return reader.config()
    except KeyError as error:
        return reader.refuse(f"the keys, which lack {error},")
