"""Time moeq on a GPU beside PyTorch's grouped bf16 product and, if it is given, ggml's CUDA back end."""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import torch

from timers import Timer, compile_peer

TOKENS = [1, 4, 16, 64, 512, 4096]
# Shape, formats and precision. "a+b" is a for gate and up, and b for down.
SUITE = [
    *(f"qwen3-30b:{format}" for format in ("q4_k", "q4_0", "q6_k", "q8_0", "iq4_xs", "iq2_xxs", "bf16")),
    "fine-grained:iq3_xxs+iq4_nl",
    "gpt-oss-20b:mxfp4",
    "deepseek-v3:q4_k",
    "deepseek-v3:fp8_block",
    "deepseek-v3:fp8_block:fp8",
    "dense:q4_k",
]
TURN_SECONDS = "0.02"
DID_THE_WORK = 0.25
CEILING_SIDE = 8192
SIZES = ("hidden", "intermediate", "experts", "top_k")
STAGES = ("plan", "quantize", "gate_up", "down", "combine")


def milliseconds(work: Callable[[], object], calls: int, capture: bool = True) -> float:
    """For one of `calls` in `work`, from a graph so that Python's time does not count."""
    work()
    if capture:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / calls)
    return median(times)


def has_grouped_kernel() -> bool:
    """Without one, PyTorch reads the groups on the host and loops, which no graph can capture."""
    return torch.cuda.get_device_capability()[0] in (9, 10)


def gaussian(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def tensor_ceilings() -> dict[str, float]:
    """The TFLOP/s of cuBLAS on large square matrices."""
    side = CEILING_SIDE
    a, b, one = gaussian(side, side), gaussian(side, side), torch.ones((), device="cuda")
    products: dict[str, Callable[[], object]] = {"bf16": lambda: a @ b.T}
    if torch.cuda.get_device_capability() >= (8, 9):
        a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        products["fp8"] = lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=torch.bfloat16)
    return {name: 2e-9 * side**3 / milliseconds(product, 1) for name, product in products.items()}


def torch_layer(shape: dict[str, int], tokens: int) -> float:
    """The same layer on bf16 weights: sort, gather, grouped products and the weighted sum."""
    hidden, inner, experts, top_k = (shape[key] for key in SIZES)
    calls, x = 16 if tokens < 512 else 4, gaussian(tokens, hidden)
    if experts == 0:
        matrices = [gaussian(inner, hidden) for _ in range(calls)]
        return milliseconds(lambda: [x @ matrix.T for matrix in matrices], calls)
    gate_up, down = gaussian(experts, 2 * inner, hidden) / hidden**0.5, gaussian(experts, hidden, inner)
    weights, numbers = gaussian(tokens, 1, top_k), torch.arange(experts, device="cuda")
    routings = [torch.rand(tokens, experts, device="cuda").topk(top_k).indices.flatten() for _ in range(calls)]

    def layer(ids: torch.Tensor) -> torch.Tensor:
        ordered, slots = ids.sort()
        ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[slots // top_k], gate_up.mT, ends).chunk(2, dim=1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
        return weights @ torch.empty_like(rows).index_copy_(0, slots, rows).view(tokens, top_k, hidden)

    return milliseconds(lambda: [layer(ids) for ids in routings], calls, capture=has_grouped_kernel())


def race(ours: Timer, ggml: Timer | None, tokens: int, rounds: int) -> tuple[dict[str, Any], float | None]:
    """Our median answer, and ggml's median time."""
    mine, theirs = [], []
    for _ in range(rounds):
        mine.append(ours.ask(tokens))
        if ggml is not None:
            answer = ggml.ask(tokens)
            if not answer["error"] < DID_THE_WORK:
                raise SystemExit(f"ggml is wrong: its error is {answer['error']}")
            theirs.append(answer["ms"])
    return sorted(mine, key=lambda answer: answer["ms"])[rounds // 2], median(theirs) if theirs else None


def compare(arguments: argparse.Namespace, driver: Path | None) -> None:
    shapes = json.loads(subprocess.check_output([arguments.moeq, "info", "--json"]))["shapes"]
    ceilings = tensor_ceilings()
    torch_times: dict[tuple[str, int], float] = {}
    print(
        torch.cuda.get_device_name(),
        *(f"cuBLAS {name} {rate:.0f} TFLOP/s" for name, rate in ceilings.items()),
        sep=", ",
    )
    print("\n| Case | Tokens | ms | Of copy rate | TFLOP/s | Of cuBLAS | Over ggml | Over PyTorch | Stages, µs |")
    print("|---|" + "--:|" * 7 + "---|")
    for case in arguments.cases:
        shape, formats, precision = [*case.split(":"), "auto"][:3]
        if shape not in shapes:
            shapes[shape] = dict(zip(SIZES, map(int, shape.split("x")), strict=True))
        format, down = (formats.split("+") * 2)[:2]
        command = [str(arguments.moeq), "bench", "--paced", "--device", "cuda", "--seconds", TURN_SECONDS]
        command += [
            "--shape",
            shape,
            "--format",
            format,
            "--precision",
            precision,
            *["--down-format", down] * (down != format),
        ]
        sizes = [str(shapes[shape][key]) for key in SIZES]
        with ExitStack() as stack:
            ours, ggml = stack.enter_context(closing(Timer("moeq", command))), None
            if driver is not None:
                ggml = Timer("ggml", [str(driver), format, *sizes, "1", "0", TURN_SECONDS, down, "plain"])
                ggml = ggml if stack.enter_context(closing(ggml)).available() else None
            copy_rate = ours.ask(0)["read_gbps"]
            for tokens in arguments.tokens:
                mine, theirs = race(ours, ggml, tokens, arguments.rounds)
                if (shape, tokens) not in torch_times:
                    torch_times[shape, tokens] = torch_layer(shapes[shape], tokens)
                    torch.cuda.empty_cache()
                tflops = mine["gflops"] / 1e3
                cells = [case, tokens, f"{mine['ms']:.4f}", f"{mine['gbps'] / copy_rate:.0%}", f"{tflops:.0f}"]
                cells += [f"{tflops / ceilings.get(precision, ceilings['bf16']):.0%}"]
                cells += [f"{ms / mine['ms']:.2f}" if ms else "" for ms in (theirs, torch_times[shape, tokens])]
                cells += [" ".join(f"{1e3 * mine['stage_ms'][stage]:.0f}" for stage in STAGES)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    print(f"\nThe copy rate was {copy_rate:.0f} GB/s. Stages, timed apart: {', '.join(STAGES)}.")
    if not has_grouped_kernel():
        print("PyTorch has no grouped kernel for this GPU, so its times include its work on the host.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--moeq", type=Path, required=True, help="the command, built with CUDA")
    parser.add_argument("--ggml", nargs=2, type=Path, metavar=("SOURCE", "BUILD"), help="llama.cpp, built with CUDA")
    parser.add_argument("--cases", nargs="+", default=SUITE, metavar="SHAPE:FORMAT[:PRECISION]")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each program gets at each token count")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        driver = Path(folder, "ggml") if arguments.ggml else None
        if driver is not None:
            compile_peer("peer_layer.cpp", arguments.ggml[0], arguments.ggml[1], driver, "PEER_CUDA")
        compare(arguments, driver)


if __name__ == "__main__":
    main()
