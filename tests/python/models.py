"""Weights, GGUF files and expected results, from the `gguf` package and NumPy. Nothing here uses moeq."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# For the types that `gguf` cannot quantize: where a block's f16 scales are, and sizes that give weights near 0.05.
SCALES = {
    Type.Q4_K: {0: 2e-4, 2: 1.5e-3},
    Type.Q5_K: {0: 1e-4, 2: 1.5e-3},
    Type.Q6_K: {208: 4e-5},
    Type.IQ2_XXS: {0: 1e-3},
}


def random_tensor(rng, format, shape):
    """Bytes, [..., bytes in a row]."""
    kind = Type[format.upper()]
    if kind not in SCALES:
        return gguf.quantize(rng.normal(0, 0.05, shape).astype(np.float32), kind).view(np.uint8)
    data = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    halves = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)
    for offset, size in SCALES[kind].items():
        halves[:, offset // 2] = size * rng.uniform(0.5, 1.5, len(halves))
    return data


def decode(data, format):
    return gguf.dequantize(data, Type[format.upper()])


def relative_l2(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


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
        for name, (data, format) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=Type[format.upper()])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]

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
