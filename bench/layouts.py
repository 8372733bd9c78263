"""Time the layouts of safetensors releases against the GGUF format of their width, on the qwen3-30b shape."""

from collections.abc import Callable

import numpy as np

import moeq
from servers import banks, caller, time_ratio


def as_it_is(bank: moeq.Weights) -> moeq.Weights:
    return bank


def with_biases(bank: moeq.Weights) -> moeq.Weights:
    """As MLX has them, in groups of 64."""
    scales = np.full((*bank.shape[:2], bank.shape[2] // 64), 1e-3, np.float16)
    return moeq.Weights(bank.data, bank.format, bank.shape, scales=scales, biases=-8 * scales)


def rotated(bank: moeq.Weights) -> moeq.Weights:
    signs = np.random.default_rng(1).choice([-1.0, 1.0], bank.shape[2])
    return moeq.Weights(bank.data, bank.format, bank.shape, input_scales=signs, hadamard_block=128)


def main() -> None:
    layouts: list[tuple[str, str, Callable[[moeq.Weights], moeq.Weights], list[str]]] = [
        ("int8 by row", "int8", as_it_is, ["q8_0"]),
        ("8 bits in groups of 128", "uint8", as_it_is, ["q8_0"]),
        ("4 bits in groups of 128", "int4", as_it_is, ["q4_0"]),
        ("MLX, 8 bits", "uint8", with_biases, ["q8_0"]),
        ("MLX, 6 bits", "uint6", with_biases, ["q6_k"]),
        ("MLX, 5 bits", "uint5", with_biases, ["q5_k"]),
        ("MLX, 4 bits or fewer", "int4", with_biases, ["q4_k", "q3_k", "q2_k"]),
        ("Rotated q4_0", "q4_0", rotated, ["q4_0"]),
    ]
    print("| Layout | Against | Time at 1 token | At 512 |\n| --- | --- | --: | --: |")
    for name, format, change, peers in layouts:
        gate, up, down = map(change, banks(format))
        ours = moeq.Experts(gate, up, down)
        for peer in peers:
            theirs = moeq.Experts(*banks(peer))
            ratios = (time_ratio(caller(ours, n), caller(theirs, n), calls) for n, calls in ((1, 64), (512, 1)))
            print(f"| {name} | {peer} |", " | ".join(f"{ratio:.2f}" for ratio in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
