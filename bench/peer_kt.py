"""`peer_layer` on ktransformers' kt-kernel, which must be importable: a token count in, a line of JSON out.

peer_kt.py FORMAT HIDDEN INTERMEDIATE EXPERTS TOP_K THREADS SKEW SECONDS
"""

import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file

METHODS = {"fp8_block": "FP8", "fp8_channel": "FP8_PERCHANNEL", "int4": "RAWINT4"}
MOST_TOKENS = 2048
UNAVAILABLE = 3


def make_matrix(format: str, rows: int, cols: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Its tensors, and its values."""
    if format == "int4":
        packed = torch.randint(0, 256, (rows, cols // 2), dtype=torch.uint8)
        scales = torch.full((rows, cols // 32), 2.0**-8, dtype=torch.bfloat16)
        values = (torch.stack([packed & 15, packed >> 4], -1).reshape(rows, cols) - 8.0) * 2.0**-8
        return {"weight_packed": packed.view(torch.int32), "weight_scale": scales}, values
    codes = (torch.randn(rows, cols) * 64).to(torch.float8_e4m3fn)
    key, shape = (
        ("weight_scale_inv", (rows // 128, cols // 128)) if format == "fp8_block" else ("weight_scale", (rows, 1))
    )
    return {"weight": codes, key: torch.full(shape, 2.0**-12)}, codes.float() * 2.0**-12


def load(
    format: str, hidden: int, inner: int, experts: int, top_k: int, threads: int
) -> tuple[Any, list[torch.Tensor]]:
    """Every expert has the same values, in memory of its own."""
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    matrices = {name: make_matrix(format, *shape) for name, shape in shapes.items()}
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{name}_proj.{key}": tensor.clone()
        for name, (parts, _) in matrices.items()
        for key, tensor in parts.items()
        for expert in range(experts)
    }
    # Its wrapper asks for pinned memory, which only exists beside a GPU.
    zeros: Callable[..., torch.Tensor] = torch.zeros
    unpinned = patch("torch.zeros", lambda *sizes, **options: zeros(*sizes, **options | {"pin_memory": False}))
    with tempfile.TemporaryDirectory() as folder, unpinned:
        save_file(tensors, Path(folder, "model.safetensors"))
        wrapper = importlib.import_module("kt_kernel").KTMoEWrapper(
            0, experts, top_k, hidden, inner, None, threads, 1, folder, MOST_TOKENS, method=METHODS[format]
        )
        wrapper.load_weights(torch.arange(experts))
    return wrapper, [values for _, values in matrices.values()]


def main() -> None:
    format, (hidden, inner, experts, top_k, threads) = sys.argv[1], map(int, sys.argv[2:7])
    skew, seconds = map(float, sys.argv[7:9])
    if format not in METHODS or experts == 0:
        sys.exit(UNAVAILABLE)
    torch.set_num_threads(1)
    wrapper, (gate, up, down) = load(format, hidden, inner, experts, top_k, threads)
    popularity = torch.arange(1, experts + 1) ** -skew
    for line in sys.stdin:
        tokens = torch.tensor([int(line)], dtype=torch.int32)
        x = torch.randn(int(line), hidden).bfloat16()
        y, weights = torch.zeros_like(x), torch.full((len(x), top_k), 1 / top_k)
        spent: list[float] = []
        while sum(spent) < seconds or len(spent) < 2:
            ids = torch.multinomial(popularity[torch.randperm(experts)].expand(len(x), -1), top_k)
            pointers = [tensor.data_ptr() for tensor in (ids, weights, x, y)]
            start = time.perf_counter()
            # Not through its task queue, whose thread would compete with the workers for a core.
            wrapper.moe.forward(tokens.data_ptr(), top_k, *pointers, False)
            spent.append(time.perf_counter() - start)
        want = down @ (torch.nn.functional.silu(gate @ x[0].float()) * (up @ x[0].float()))
        error = torch.linalg.norm(y[0] - want) / torch.linalg.norm(want)
        print(json.dumps({"ms": 1e3 * median(spent), "error": error.item()}), flush=True)


if __name__ == "__main__":
    main()
