"""A trained model in transformers, plain and with moeq: perplexity, memory, tokens/s, and the experts alone."""

import argparse
import json
import math
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import moeq.transformers

IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")
DTYPES = ("float32", "bfloat16")
FORMATS = ("q8_0", "q4_k")
WINDOW, NEW_TOKENS = 512, 32


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def load(name: str, dtype: str, experts: str) -> Any:
    if experts in IMPLEMENTATIONS:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation=experts)
    return moeq.transformers.from_pretrained(name, experts, dtype=dtype)


def whole_model(model: Any, windows: torch.Tensor) -> dict[str, float]:
    def generate(count: int) -> None:
        model.generate(windows[:1, :16], min_new_tokens=count, max_new_tokens=count, do_sample=False)

    def prompt(window: torch.Tensor) -> None:
        model(window[None], logits_to_keep=1)

    generate(2)
    step = median(seconds(partial(generate, NEW_TOKENS + 1)) - seconds(partial(generate, 1)) for _ in range(3))
    reading = median(seconds(partial(prompt, window)) for window in windows[:3])
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    losses = [float(model(window[None], labels=window[None]).loss) for window in windows]
    return {
        "perplexity": math.exp(sum(losses) / len(losses)),
        "resident MiB": resident / 2**20,
        "prompt tokens/s": WINDOW / reading,
        "generated tokens/s": NEW_TOKENS / step,
    }


def experts_alone(name: str, window: torch.Tensor) -> None:
    """Every layer in turn, on the inputs that it gets from the text, so that weights come from DRAM."""

    def layers_of(model: Any) -> list[Any]:
        return [module for key, module in model.named_modules() if key.endswith(".experts")]

    plain = {dtype: load(name, dtype, "eager") for dtype in DTYPES}
    ours = {format: layers_of(load(name, "float32", format)) for format in ("bf16", *FORMATS)}
    inputs: list[Any] = []
    hooks = [m.register_forward_pre_hook(lambda _, given: inputs.append(given)) for m in layers_of(plain["float32"])]
    plain["float32"](window[None], logits_to_keep=1)
    for hook in hooks:
        hook.remove()

    def milliseconds(layers: list[Any], rows: slice, dtype: torch.dtype = torch.float32) -> float:
        given = [(x[rows].to(dtype), ids[rows], weights[rows].to(dtype)) for x, ids, weights in inputs]
        return 1e3 * seconds(lambda: [layer(*one) for layer, one in zip(layers, given, strict=True)]) / len(layers)

    for turns in ([slice(token, token + 1) for token in range(100, 121)], [slice(WINDOW)] * 3):
        times: dict[str, list[float]] = {}
        for rows in turns:
            for dtype, model in plain.items():
                # batched_mm copies an expert for each slot, which for 512 tokens is tens of gigabytes.
                for implementation in IMPLEMENTATIONS[: 2 if rows.stop == WINDOW else 3]:
                    model.set_experts_implementation(implementation)
                    spent = milliseconds(layers_of(model), rows, model.dtype)
                    times.setdefault(f"{implementation} {dtype}", []).append(spent)
            for format, layers in ours.items():
                times.setdefault(format, []).append(milliseconds(layers, rows))
        best = min(median(spent) for key, spent in times.items() if key not in ours)
        print(f"Experts alone, {len(window[turns[0]])} tokens: ms for a layer, and speed over the best of transformers")
        for key, rounds in times.items():
            print(f"  {key}: {median(rounds):.3g}, {best / median(rounds):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, for the perplexity")
    parser.add_argument("--only", nargs=2, metavar=("DTYPE", "EXPERTS"), help="one whole model, in this process")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text("utf-8-sig")).input_ids[: arguments.windows * WINDOW])
    if len(tokens) < arguments.windows * WINDOW:
        parser.error(f"the text has only {len(tokens)} tokens")
    windows = tokens.view(-1, WINDOW)
    with torch.inference_mode():
        if arguments.only:
            measured = whole_model(load(arguments.model, *arguments.only), windows)
            print(*arguments.only, json.dumps({key: round(value, 3) for key, value in measured.items()}))
            return
        for setting in [*((dtype, "grouped_mm") for dtype in DTYPES), *(("float32", f) for f in FORMATS)]:
            subprocess.run([sys.executable, *sys.argv, "--only", *setting], check=True)
        experts_alone(arguments.model, windows[0])


if __name__ == "__main__":
    main()
