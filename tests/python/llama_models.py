"""Whole models with random weights, which llama.cpp can run. As a script: writes those that are timed."""

import argparse
import re
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from models import random_tensor, write_gguf

TOKENS = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
LATENT, ROTARY, QUERY_RANK = 512, 64, 1536  # DeepSeek's
STATE, TAPS = 128, 4  # the delta net's


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    hidden: int = 512
    inner: int = 256
    experts: int = 16
    top_k: int = 2
    heads: int = 4
    kv_heads: int = 4
    head: int = 128


SMALL = Shape()
K_QUANTS = ("q4_k", "q4_k", "q6_k")
TIMED = {
    "qwen3-30b": ("qwen3moe", K_QUANTS, Shape(4, 2048, 768, 128, 8, heads=32)),
    "qwen3.6-35b": ("qwen35moe", K_QUANTS, Shape(4, 2048, 512, 256, 8, heads=16, kv_heads=2, head=256)),
    "gpt-oss-20b": ("gpt-oss", ("mxfp4",) * 3, Shape(2, 2880, 2880, 32, 4, heads=64, kv_heads=8, head=64)),
    "deepseek-v3": ("deepseek2", K_QUANTS, Shape(1, 7168, 2048, 32, 8, heads=128, kv_heads=1)),
}


class _Model:
    def __init__(self, architecture, shape):
        self.architecture, self.shape = architecture, shape
        self.rng, self.tensors = np.random.default_rng(1), {}
        self.keys = {
            "block_count": shape.layers,
            "context_length": 65536,
            "embedding_length": shape.hidden,
            "feed_forward_length": shape.inner,
            "expert_feed_forward_length": shape.inner,
            "expert_count": shape.experts,
            "expert_used_count": shape.top_k,
            "attention.head_count": shape.heads,
            "attention.head_count_kv": shape.kv_heads,
            "attention.key_length": shape.head,
            "attention.value_length": shape.head,
        }

    def add(self, name, format, *sizes):
        format = "q8_0" if format.endswith("_k") and sizes[-1] % 256 else format
        self.tensors[name] = (random_tensor(self.rng, format, sizes), format)

    def add_floats(self, name, values):
        self.tensors[name] = (np.asarray(values, np.float32), "f32")

    def add_attention(self, layer):
        shape = self.shape
        gated = 2 if self.architecture == "qwen35moe" else 1
        for name, heads in (("q", gated * shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
            self.add(f"{layer}.attn_{name}.weight", "q6_k" if name == "v" else "q4_k", heads * shape.head, shape.hidden)
        self.add(f"{layer}.attn_output.weight", "q4_k", shape.hidden, shape.heads * shape.head)
        if self.architecture == "gpt-oss":
            self.keys["attention.sliding_window"] = 128
            self.add(f"{layer}.attn_sinks.weight", "f32", shape.heads)
            self.add(f"{layer}.attn_output.bias", "f32", shape.hidden)
            for name, heads in (("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
                self.add(f"{layer}.attn_{name}.bias", "f32", heads * shape.head)
        else:
            for name in ("q", "k"):
                self.add_floats(f"{layer}.attn_{name}_norm.weight", np.full(shape.head, 0.5))

    def add_latent_attention(self, layer):
        hidden, heads, head = self.shape.hidden, self.shape.heads, self.shape.head
        self.keys |= {"rope.dimension_count": ROTARY, "expert_shared_count": 1, "vocab_size": len(TOKENS)}
        self.keys |= {"leading_dense_block_count": 0, "expert_weights_scale": 1.0, "expert_gating_func": 1}
        for key, value in {
            "q_lora_rank": QUERY_RANK,
            "kv_lora_rank": LATENT,
            "key_length": LATENT + ROTARY,
            "value_length": LATENT,
            "key_length_mla": head + ROTARY,
            "value_length_mla": head,
        }.items():
            self.keys[f"attention.{key}"] = value
        self.add(f"{layer}.attn_q_a.weight", "q4_k", QUERY_RANK, hidden)
        self.add(f"{layer}.attn_q_b.weight", "q4_k", heads * (head + ROTARY), QUERY_RANK)
        self.add(f"{layer}.attn_kv_a_mqa.weight", "q4_k", LATENT + ROTARY, hidden)
        self.add(f"{layer}.attn_k_b.weight", "q8_0", heads, LATENT, head)
        self.add(f"{layer}.attn_v_b.weight", "q8_0", heads, head, LATENT)
        self.add(f"{layer}.attn_output.weight", "q4_k", hidden, heads * head)
        self.add_floats(f"{layer}.attn_q_a_norm.weight", np.full(QUERY_RANK, 0.1))
        self.add_floats(f"{layer}.attn_kv_a_norm.weight", np.full(LATENT, 0.1))

    def add_delta_net(self, layer):
        hidden, key_heads, heads = self.shape.hidden, self.shape.heads, 2 * self.shape.heads
        self.keys |= {"ssm.conv_kernel": TAPS, "ssm.inner_size": heads * STATE, "ssm.state_size": STATE}
        self.keys |= {"ssm.time_step_rank": heads, "ssm.group_count": key_heads, "rope.dimension_count": ROTARY}
        self.keys |= {"rope.dimension_sections": [11, 11, 10, 0], "expert_shared_feed_forward_length": self.shape.inner}
        channels = (2 * key_heads + heads) * STATE
        self.add(f"{layer}.attn_qkv.weight", "q6_k", channels, hidden)
        for name, rows in (("attn_gate", heads * STATE), ("ssm_alpha", heads), ("ssm_beta", heads)):
            self.add(f"{layer}.{name}.weight", "q4_k", rows, hidden)
        self.add(f"{layer}.ssm_out.weight", "q4_k", hidden, heads * STATE)
        self.add_floats(f"{layer}.ssm_conv1d.weight", self.rng.normal(0, 0.5, (channels, TAPS)))
        self.add_floats(f"{layer}.ssm_dt.bias", self.rng.normal(0, 1, heads))
        self.add_floats(f"{layer}.ssm_a", -self.rng.uniform(0.01, 1, heads))
        self.add_floats(f"{layer}.ssm_norm.weight", np.full(STATE, 0.1))

    def add_experts(self, layer, formats, scales):
        shape, oss = self.shape, self.architecture == "gpt-oss"
        self.add(f"{layer}.ffn_gate_inp.weight", "f32", shape.experts, shape.hidden)
        for name, format in zip(("gate", "up", "down"), formats, strict=True):
            rows, cols = (shape.hidden, shape.inner) if name == "down" else (shape.inner, shape.hidden)
            self.add(f"{layer}.ffn_{name}_exps.weight", format, shape.experts, rows, cols)
            if oss:
                self.add_floats(f"{layer}.ffn_{name}_exps.bias", self.rng.normal(0, 0.5, (shape.experts, rows)))
            if scales:
                self.add_floats(f"{layer}.ffn_{name}_exps.scale", self.rng.uniform(0.5, 2, shape.experts))
            if self.architecture in ("qwen35moe", "deepseek2"):
                self.add(f"{layer}.ffn_{name}_shexp.weight", format, rows, cols)
        if oss:
            self.add(f"{layer}.ffn_gate_inp.bias", "f32", shape.experts)
        if self.architecture == "qwen35moe":
            self.add(f"{layer}.ffn_gate_inp_shexp.weight", "f32", shape.hidden)


def write_model(path, architecture="qwen3moe", formats=K_QUANTS, scales=False, shape=SMALL):
    model = _Model(architecture, shape)
    model.add_floats("token_embd.weight", model.rng.normal(0, 1, (len(TOKENS), shape.hidden)))
    model.add_floats("output_norm.weight", np.ones(shape.hidden))
    model.add("output.weight", "q8_0", len(TOKENS), shape.hidden)
    for number in range(shape.layers):
        layer = f"blk.{number}"
        if architecture == "deepseek2":
            model.add_latent_attention(layer)
        elif architecture == "qwen35moe" and number % 4 != 3:
            model.add_delta_net(layer)
        else:
            model.add_attention(layer)
        # Attention averages over tokens. It is weak, or they would all go to the same experts.
        model.add_floats(f"{layer}.attn_norm.weight", np.full(shape.hidden, 150 / shape.hidden))
        norm = "post_attention_norm" if architecture in ("gpt-oss", "qwen35moe") else "ffn_norm"
        model.add_floats(f"{layer}.{norm}.weight", np.ones(shape.hidden))
        model.add_experts(layer, formats, scales)

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in model.keys.items():
        add = {list: writer.add_array, float: writer.add_float32, int: writer.add_uint32}[type(value)]
        add(f"{architecture}.{key}", value)
    return write_gguf(path, writer, model.tensors)


def write_lora(path, rank=8):
    """For the first layer's down experts and its attention output."""
    rng, tensors = np.random.default_rng(2), {}
    for name, experts, cols in (("ffn_down_exps", (SMALL.experts,), SMALL.inner), ("attn_output", (), SMALL.hidden)):
        for letter, shape in (("a", (rank, cols)), ("b", (SMALL.hidden, rank))):
            values = rng.normal(0, 0.1, (*experts, *shape)).astype(np.float16)
            tensors[f"blk.0.{name}.weight.lora_{letter}"] = (values, "f16")
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    return write_gguf(path, writer, tensors)


@dataclass
class Run:
    """What tests/ggml/run_model wrote."""

    logits: np.ndarray
    log: str

    def counts(self):
        """Fused layers, unfused products of experts, and dense products."""
        found = re.search(r"ran (\d+) fused layers, (\d+) unfused products of experts, (\d+) dense", self.log)
        return tuple(map(int, found.groups())) if found else (0, 0, 0)

    def attentions(self):
        """And delta nets."""
        return tuple(map(int, re.search(r"(\d+) attentions, (\d+) delta nets", self.log).groups()))

    def on_gpu(self):
        """Bytes moved, and products of experts."""
        return tuple(map(int, re.search(r"mock GPU: (\d+) bytes moved, (\d+) products", self.log).groups()))

    def agrees_with(self, other):
        """Both round their activations, which sends a few tokens to other experts."""
        errors = np.linalg.norm(self.logits - other.logits, axis=1) / np.linalg.norm(other.logits, axis=1)
        return np.quantile(errors, 0.75) < 0.03 and np.median(errors[-4:]) < 0.03


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=TIMED)
    parser.add_argument("--layers", type=int, help="in place of the few that each has")
    arguments = parser.parse_args()
    for name in arguments.names:
        architecture, formats, shape = TIMED[name]
        write_model(
            arguments.folder / f"{name}.gguf",
            architecture,
            formats,
            shape=replace(shape, layers=arguments.layers or shape.layers),
        )
