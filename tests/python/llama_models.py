"""Whole models with random weights, which llama.cpp can run. As a script: writes the one that is timed."""

import sys
from dataclasses import dataclass

import gguf
import numpy as np

from models import random_tensor, write_gguf

HEAD = 128
TOKENS = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    hidden: int = 512
    inner: int = 256
    experts: int = 16
    top_k: int = 2
    heads: int = 4
    kv_heads: int = 4


SMALL = Shape()
QWEN3_30B = Shape(layers=4, hidden=2048, inner=768, experts=128, top_k=8, heads=32)


def write_model(path, architecture="qwen3moe", formats=("q4_k", "q4_k", "q6_k"), scales=False, shape=SMALL):
    rng, tensors = np.random.default_rng(1), {}

    def add(name, format, *sizes):
        tensors[name] = (random_tensor(rng, format, sizes), format)

    def add_floats(name, values):
        tensors[name] = (np.asarray(values, np.float32), "f32")

    oss = architecture == "gpt-oss"
    add_floats("token_embd.weight", rng.normal(0, 1, (len(TOKENS), shape.hidden)))
    add_floats("output_norm.weight", np.ones(shape.hidden))
    add("output.weight", "q8_0", len(TOKENS), shape.hidden)
    for layer in (f"blk.{number}" for number in range(shape.layers)):
        for name, heads in (("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
            add(f"{layer}.attn_{name}.weight", "q6_k" if name == "v" else "q4_k", heads * HEAD, shape.hidden)
        add(f"{layer}.attn_output.weight", "q4_k", shape.hidden, shape.heads * HEAD)
        # Attention averages over tokens. It is weak, or they would all go to the same experts.
        add_floats(f"{layer}.attn_norm.weight", np.full(shape.hidden, 150 / shape.hidden))
        add_floats(f"{layer}.{'post_attention_norm' if oss else 'ffn_norm'}.weight", np.ones(shape.hidden))
        add(f"{layer}.ffn_gate_inp.weight", "f32", shape.experts, shape.hidden)
        for name, format in zip(("gate", "up", "down"), formats, strict=True):
            rows, cols = (shape.hidden, shape.inner) if name == "down" else (shape.inner, shape.hidden)
            add(f"{layer}.ffn_{name}_exps.weight", format, shape.experts, rows, cols)
            if oss:
                add_floats(f"{layer}.ffn_{name}_exps.bias", rng.normal(0, 0.5, (shape.experts, rows)))
            if scales:
                add_floats(f"{layer}.ffn_{name}_exps.scale", rng.uniform(0.5, 2, shape.experts))
        if oss:
            for name, size in (
                ("attn_sinks.weight", shape.heads),
                ("attn_output.bias", shape.hidden),
                ("ffn_gate_inp.bias", shape.experts),
            ):
                add(f"{layer}.{name}", "f32", size)
        else:
            for name in ("q", "k"):
                add_floats(f"{layer}.attn_{name}_norm.weight", np.full(HEAD, 0.5))

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_layer_norm_rms_eps(1e-6)
    for key, value in {
        "block_count": shape.layers,
        "context_length": 4096,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.inner,
        "expert_feed_forward_length": shape.inner,
        "expert_count": shape.experts,
        "expert_used_count": shape.top_k,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        **({"attention.sliding_window": 128} if oss else {}),
    }.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    return write_gguf(path, writer, tensors)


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


if __name__ == "__main__":
    write_model(sys.argv[1], shape=QWEN3_30B)
