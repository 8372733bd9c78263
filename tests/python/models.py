"""Weights, GGUF files and expected results, from the `gguf` package and NumPy. Nothing here uses moeq."""

import functools

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

NOT_IN_GGUF = ("fp8_block", "fp8_channel", "mxfp8", "mxfp4_hf", "nvfp4_hf", "int4", "int8", "uint5", "uint6", "uint8")
# The block's columns and bytes, for types that `gguf` lacks or cannot decode.
DECODED_HERE = {"f8_e4m3": (1, 1), "q8_1": (32, 36), "q8_k": (256, 292), "q2_0": (64, 18), "q1_0": (128, 18)}
GGUF_FORMATS = {
    **{kind.name.lower(): gguf.GGML_QUANT_SIZES[kind] for kind in (Type.F32, Type.F16, *gguf.quants._type_traits)},
    **DECODED_HERE,
}


def random_tensor(rng, format, shape):
    """Bytes, [..., bytes in a row], for weights near 0.05: random blocks, drawn from those that decode to that."""
    if format in ("f32", "f16", "bf16"):
        return gguf.quantize(rng.normal(0, 0.05, shape).astype(np.float32), Type[format.upper()]).view(np.uint8)
    pool = plausible_blocks(format)
    return pool[rng.integers(0, len(pool), (*shape[:-1], shape[-1] // GGUF_FORMATS[format][0]))].reshape(
        *shape[:-1], -1
    )


@functools.cache
def plausible_blocks(format):
    rng = np.random.default_rng(1)
    blocks = rng.integers(0, 256, (40000, GGUF_FORMATS[format][1]), np.uint8)
    if format == "nvfp4":  # four scales would seldom all be small
        blocks[:, :4] %= 16
    with np.errstate(all="ignore"):
        values = decode(blocks, format)
        size = np.sqrt(np.mean(values**2, -1))
        centred = np.abs(values.mean(-1)) < 0.6 * size
    return blocks[(size > 0.02) & (size < 0.1) & (centred | (format == "f8_e4m3"))]


def decode(data, format):
    if format not in DECODED_HERE:
        return gguf.dequantize(data, Type[format.upper()])
    blocks = np.ascontiguousarray(data).reshape(-1, DECODED_HERE[format][1])
    if format == "f8_e4m3":
        values = blocks.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    elif format == "q8_k":
        values = blocks[:, :4].view(np.float32) * blocks[:, 4:260].view(np.int8)
    else:
        bits = np.unpackbits(blocks[:, 2:], -1, bitorder="little").view(np.int8)
        levels = {
            "q8_1": blocks[:, 4:].view(np.int8),
            "q2_0": bits[:, ::2] + 2 * bits[:, 1::2] - 1,
            "q1_0": 2 * bits - 1,
        }
        values = blocks[:, :2].view(np.float16).astype(np.float32) * levels[format]
    return values.reshape(*data.shape[:-1], -1)


def relative_l2(got, want):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def softmax(logits):
    scores = np.exp(logits - logits.max(-1, keepdims=True))
    return scores / scores.sum(-1, keepdims=True)


def silu_gate(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def experts_output(gate, up, down, x, ids, weights, activation=silu_gate):
    y = np.zeros(x.shape)
    for (token, slot), expert in np.ndenumerate(ids):
        if expert >= 0:
            row = x[token].astype(np.float64)
            y[token] += float(weights[token, slot]) * (down[expert] @ activation(gate[expert] @ row, up[expert] @ row))
    return y


def write_gguf(path, writer, tensors):
    """Returns the path of the first shard."""
    for name, (data, format) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=Type[format.upper()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


class Model:
    """The MoE tensors of a small model. Change `keys` and `tensors` before writing to make odd files."""

    def __init__(self, architecture="qwen3moe", layers=(0, 2), formats=("q4_k", "q4_k", "q5_0")):
        rng = np.random.default_rng(1)
        self.architecture = architecture
        self.hidden, inner, self.experts, self.top_k = 256, 64, 6, 2
        self.keys = {
            "block_count": max(layers) + 1,
            "embedding_length": self.hidden,
            "expert_count": self.experts,
            "expert_used_count": self.top_k,
        }
        self.tensors = {}
        self.add(rng, "token_embd.weight", "q8_0", (10, self.hidden))
        for layer in layers:
            self.add(rng, f"blk.{layer}.ffn_norm.weight", "f32", (self.hidden,))
            self.add(rng, f"blk.{layer}.ffn_gate_inp.weight", "f32", (self.experts, self.hidden))
            for name, format in zip(("gate", "up", "down"), formats, strict=True):
                shape = (self.hidden, inner) if name == "down" else (inner, self.hidden)
                self.add(rng, f"blk.{layer}.ffn_{name}_exps.weight", format, (self.experts, *shape))

    def add(self, rng, name, format, shape):
        self.tensors[name] = (random_tensor(rng, format, shape), format)

    def write(self, path, alignment=None, **split):
        """Returns the path of the first shard."""
        writer = gguf.GGUFWriter(path, self.architecture, **split)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.keys.items():
            (writer.add_string if isinstance(value, str) else writer.add_uint32)(f"{self.architecture}.{key}", value)
        writer.add_token_list(["a", "b", "ç"])
        writer.add_token_scores([0.0, 1.0, 2.0])
        return write_gguf(path, writer, self.tensors)

    def values(self, layer, name):
        return decode(*self.tensors[f"blk.{layer}.ffn_{name}.weight"])

    def output(self, layer, x):
        scores = softmax(x.astype(np.float64) @ self.values(layer, "gate_inp").T)
        ids = np.argsort(-scores, axis=-1, kind="stable")[:, : self.top_k]
        weights = np.take_along_axis(scores, ids, -1)
        if self.architecture != "olmoe":
            weights /= weights.sum(-1, keepdims=True)
        return experts_output(*(self.values(layer, f"{name}_exps") for name in ("gate", "up", "down")), x, ids, weights)

    def tokens(self, count=9):
        return np.random.default_rng(2).normal(size=(count, self.hidden)).astype(np.float32)
