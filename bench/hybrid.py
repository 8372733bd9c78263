"""Time layers whose experts do not all fit on the GPU, on the qwen3-30b shape."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch

import moeq

EXPERTS, INNER, HIDDEN, TOP_K = 128, 768, 2048, 8
TOKENS, STREAMED_TOKENS = (1, 8, 64, 512, 4096), (512, 4096)
CALLS = 41  # and a sixth of that with many tokens
NEVER = 1 << 40


def bank(rows: int, cols: int) -> moeq.Weights:
    one = moeq.quantize(np.random.default_rng(rows).standard_normal((rows, cols), np.float32) / cols**0.5, "q4_k")
    return moeq.Weights(np.tile(one.data, (EXPERTS, 1, 1)), "q4_k", (EXPERTS, rows, cols))


def milliseconds(call: Callable[[Any], object], arguments: list[Any]) -> float:
    """The median of calls that are each waited for."""
    times = []
    for argument in arguments:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(argument)
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return median(times)


def time_layer(layer: moeq.Experts, routings: list[torch.Tensor], device: str = "cuda") -> float:
    x = torch.randn(len(routings[0]), HIDDEN, device=device)
    y, weights = torch.empty_like(x), torch.rand(routings[0].shape, device=device)
    return milliseconds(lambda ids: layer(x, ids, weights, out=y), [ids.to(device) for ids in routings])


def draw(tokens: int) -> list[torch.Tensor]:
    return [
        torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices
        for _ in range(CALLS if tokens < 512 else CALLS // 6)
    ]


def main() -> None:
    gate, up, down = (bank(*shape).pack() for shape in ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)))
    total = gate.nbytes + up.nbytes + down.nbytes

    def hybrid(budget: int, stream_tokens: int | None) -> tuple[moeq.Experts, moeq.Context]:
        context = moeq.Context(device="cuda", vram_budget=budget, stream_tokens=stream_tokens)
        return moeq.Experts(gate, up, down, context=context), context

    pinned = torch.empty(total, dtype=torch.uint8, pin_memory=True)
    link = milliseconds(torch.empty_like(pinned, device="cuda").copy_, [pinned] * 5)
    streamed, on_cpu, on_gpu = (
        hybrid(0, 1)[0],
        moeq.Experts(gate, up, down),
        moeq.Experts(gate, up, down, device="cuda"),
    )
    print(f"A pinned copy runs at {1e-6 * total / link:.1f} GB/s. The CPU has {moeq.Context().threads} threads.")
    for tokens in STREAMED_TOKENS:
        share = link / time_layer(streamed, draw(tokens))
        print(f"Streaming every expert for {tokens} tokens reaches {share:.0%} of that.")

    (split, context), measured = hybrid(total // 2, NEVER), hybrid(total // 2, None)[0]
    resident = torch.from_numpy(context.resident_experts[0]).cuda()
    print(f"\nWith half the experts on the GPU; by default, {measured.explain(1).splitlines()[3]}\n")
    print("| Tokens | CPU part, ms | GPU part, ms | Together, ms | Over the longer part | With streaming, ms |")
    print("|" + "--:|" * 6)
    for tokens in TOKENS:
        routings = draw(tokens)
        cpu = time_layer(on_cpu, [torch.where(resident[ids], -1, ids) for ids in routings], "cpu")
        gpu = time_layer(on_gpu, [torch.where(resident[ids], ids, -1) for ids in routings])
        both, default = time_layer(split, routings), time_layer(measured, routings)
        print(f"| {tokens} | {cpu:.3f} | {gpu:.3f} | {both:.3f} | {both / max(cpu, gpu):.2f} | {default:.3f} |")


if __name__ == "__main__":
    main()
