"""Time what partitions and submit cost, and export against memcpy, on the qwen3-30b shape."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

import moeq

EXPERTS, INNER, HIDDEN, TOP_K = 128, 768, 2048, 8
RNG = np.random.default_rng(0)


def banks(format: str) -> tuple[moeq.Weights, moeq.Weights, moeq.Weights]:
    def bank(rows: int, cols: int) -> moeq.Weights:
        one = moeq.quantize(RNG.standard_normal((rows, cols), np.float32) / cols**0.5, format)
        scales = None if one.scales is None else np.tile(one.scales, (EXPERTS, 1, 1))
        return moeq.Weights(np.tile(one.data, (EXPERTS, 1, 1)), format, (EXPERTS, rows, cols), scales=scales)

    return bank(INNER, HIDDEN), bank(INNER, HIDDEN), bank(HIDDEN, INNER)


def time_ratio(first: Callable[[], object], second: Callable[[], object], calls: int) -> float:
    """The first's time over the second's: the median of rounds in which they take turns."""

    def seconds(call: Callable[[], object]) -> float:
        time.sleep(0.01)  # for the other's threads to stop spinning
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    return median(seconds(first) / seconds(second) for _ in range(15))


def caller(run: Callable[..., object], tokens: int) -> Callable[[], object]:
    x, weights = RNG.standard_normal((tokens, HIDDEN), np.float32), RNG.random((tokens, TOP_K), np.float32)
    routings = itertools.cycle([RNG.random((tokens, EXPERTS)).argsort()[:, :TOP_K].copy() for _ in range(64)])
    out = np.empty_like(x)
    return lambda: run(x, next(routings), weights, out=out)


def export_share(format: str, parts: int) -> float:
    """Both read another expert from DRAM each time, on the same number of threads, and write the same buffers."""
    weights = banks(format)
    experts = moeq.Experts(*weights)
    codes = [bank.data for bank in weights]
    scales = [bank.scales.view(np.uint8) for bank in weights if bank.scales is not None]
    source = np.concatenate([array.reshape(EXPERTS, -1) for array in codes + scales], axis=1)
    target = np.zeros(source.shape[1], np.uint8)
    for_parts = np.split(target[: sum(array[0].size for array in codes)], parts)
    buffers = [moeq.ExportBuffers(*np.split(part, [len(part) // 3 * 2])) for part in for_parts]
    threads = moeq.Context().threads

    def export_all() -> None:
        for expert in range(EXPERTS):
            experts.export(expert, out=buffers)

    def copy_share(thread: int) -> None:
        share = slice(thread * len(target) // threads, (thread + 1) * len(target) // threads)
        for expert in range(EXPERTS):
            np.copyto(target[share], source[expert, share])

    with ThreadPoolExecutor(threads) as pool:
        return time_ratio(lambda: list(pool.map(copy_share, range(threads))), export_all, 1)


def main() -> None:
    weights = banks("q4_k")
    whole, halved = (moeq.Experts(*weights, partitions=count) for count in (1, 2))

    def submitted(*arguments: object, out: object) -> None:
        whole.submit(*arguments, out=out).wait()

    for name, run in (("Two partitions", halved), ("submit and wait", submitted)):
        ratios = {t: time_ratio(caller(run, t), caller(whole, t), max(2, 64 // t)) for t in (1, 8, 64, 512)}
        print(f"{name}, time over a plain call, by tokens:", *(f"{t}: {ratio:.2f}" for t, ratio in ratios.items()))
    for format in ("q4_0", "q4_k", "q6_k", "q8_0", "bf16", "fp8_block", "mxfp4_hf", "int4"):
        print(f"Export of {format} in three parts, rate over memcpy: {export_share(format, 3):.2f}")


if __name__ == "__main__":
    main()
