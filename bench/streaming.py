"""Time a model's experts under a RAM budget, beside the resident model and a mapping that is held to the same budget.

Generation follows a trace of routing: its first half fills the cache, and its second is timed. A prompt comes after.
The file is dropped from the page cache, so nothing else should be using it.
"""

import argparse
import ctypes
import hashlib
import mmap
import multiprocessing
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

import gguf
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import moeq
from report import save_svg

PROMPT_TOKENS = 512
Routing = NDArray[np.int32]  # [call, layer, token, slot]


@dataclass
class Result:
    """Seconds and bytes, for a generated token and for the prompt."""

    token: float
    prompt: float
    token_bytes: float = 0
    prompt_bytes: float = 0
    trace_bytes: float = 0
    stolen: float = 0  # the share of the cores' time that a hypervisor took during the prompt


def stolen_seconds() -> float:
    """For each core."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def synthetic_trace(layers: int, experts: int, top_k: int, tokens: int = 128) -> Routing:
    """Each layer has its favourites, and a token is like the one before."""
    rng = np.random.default_rng(1)
    liking, mood, trace = 1.2 * rng.normal(size=(layers, experts)), np.zeros((layers, experts)), []
    for _ in range(tokens):
        mood = 0.7 * mood + 0.7 * rng.normal(size=mood.shape)
        trace.append(np.argsort(-liking - mood)[:, :top_k])
    return np.array(trace, np.int32)


def disk_rate(path: Path) -> float:
    """Bytes a second, by direct reads of 4 MiB at random places, eight at a time."""
    piece, threads, each = 4 << 20, 8, 32
    descriptor, pieces = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size // piece
    buffers = [mmap.mmap(-1, piece, flags=mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(piece))

    def read(buffer: mmap.mmap) -> int:
        return sum(os.preadv(descriptor, [buffer], piece * at) for at in np.random.randint(pieces, size=each))

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        rate = sum(pool.map(read, buffers)) / (time.perf_counter() - start)
    os.close(descriptor)
    return rate


class Lru:
    """The experts that a cache of this size would hold."""

    def __init__(self, sizes: list[int], budget: int) -> None:
        self.sizes, self.free, self.bytes_read = sizes, budget, 0
        self.held: OrderedDict[tuple[int, int], None] = OrderedDict()

    def use(self, layer: int, ids: Routing) -> Iterator[tuple[int, int]]:
        """Yields those that it drops."""
        for expert in np.unique(ids).tolist():
            if (layer, expert) not in self.held:
                self.free -= self.sizes[layer]
                self.bytes_read += self.sizes[layer]
            self.held[layer, expert] = None
            self.held.move_to_end((layer, expert))
        while self.free < 0:
            oldest, _ = self.held.popitem(last=False)
            self.free += self.sizes[oldest[0]]
            yield oldest


class Model:
    def __init__(self, path: Path, trace: Routing | None, threads: int | None) -> None:
        self.path, self.threads, self.checkpoint = path, threads, moeq.Checkpoint(path)
        self.numbers = self.checkpoint.moe_layers
        self.weights = [self.checkpoint.weights(number) for number in self.numbers]
        experts, _, hidden = self.weights[0].up.shape
        self.banks = [[bank for bank in (w.gate, w.up, w.down) if bank is not None] for w in self.weights]
        self.sizes = [sum(bank.data[0].nbytes for bank in banks) for banks in self.banks]
        self.total = sum(self.sizes) * experts
        if trace is None:
            trace = synthetic_trace(len(self.numbers), experts, self.weights[0].top_k)
        if trace.shape[1] < len(self.numbers) or trace.max() >= experts:
            raise SystemExit(f"a trace of shape {trace.shape} does not suit {len(self.numbers)} layers of {experts}")
        self.trace = trace[:, : len(self.numbers), None].astype(np.int32)
        rng = np.random.default_rng(2)
        scores = rng.random((1, len(self.numbers), PROMPT_TOKENS, experts))
        self.prompt = scores.argsort()[..., : trace.shape[2]].astype(np.int32)
        self.x = rng.standard_normal((PROMPT_TOKENS, hidden), np.float32)
        tensors = gguf.GGUFReader(path).tensors
        self.address = self.checkpoint.tensor(tensors[0].name).data.ctypes.data - int(tensors[0].data_offset)

    def build(self, budget: int | None = None, repack: bool = True) -> list[moeq.Experts]:
        context = moeq.Context(threads=self.threads, ram_budget=budget)
        return [self.checkpoint.experts(number, context=context, repack=repack) for number in self.numbers]

    def drop_pages(self, address: int = 0, size: int = 0) -> None:
        """By default, all."""
        offset, size = (address - self.address) // mmap.PAGESIZE * mmap.PAGESIZE if size else 0, size
        size = size or self.path.stat().st_size
        ctypes.CDLL(None).madvise(ctypes.c_void_p(self.address + offset), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        with self.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)

    def run(
        self, layers: list[moeq.Experts], routing: Routing, after: Callable[[int, Routing], None] | None = None
    ) -> float:
        """Seconds for each pass through the layers, without those of `after`."""
        x, shares = self.x[: routing.shape[2]], np.ones(routing.shape[2:], np.float32)
        y, seconds = np.empty_like(x), 0.0
        for call in routing:
            for index, (layer, ids) in enumerate(zip(layers, call, strict=True)):
                start = time.perf_counter()
                layer(x, ids, shares, out=y)
                seconds += time.perf_counter() - start
                if after:
                    after(index, ids)
        return seconds / len(routing)

    def measure(
        self,
        layers: list[moeq.Experts],
        bytes_read: Callable[[], int] = int,
        after: Callable[[int, Routing], None] | None = None,
    ) -> Result:
        first, second = np.array_split(self.trace, 2)
        self.run(layers, first, after)
        warm, token, generated = bytes_read(), self.run(layers, second, after), bytes_read()
        before, prompt, stolen = stolen_seconds(), self.run(layers, self.prompt, after), stolen_seconds()
        read = (generated - warm) / len(second), bytes_read() - generated, generated
        return Result(token, prompt, *read, (stolen - before) / prompt)

    def digest(self, layers: list[moeq.Experts]) -> bytes:
        """Of every output of the trace and the prompt."""
        outputs = hashlib.sha256()
        for call in (*self.trace, *self.prompt):
            for layer, ids in zip(layers, call, strict=True):
                outputs.update(layer(self.x[: len(ids)], ids, np.ones(ids.shape, np.float32)).tobytes())
        return outputs.digest()

    def cached_bytes(self) -> int:
        """Of the file, in the page cache."""
        size = self.path.stat().st_size
        pages = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
        if ctypes.CDLL(None).mincore(ctypes.c_void_p(self.address), ctypes.c_size_t(size), pages.ctypes) != 0:
            raise SystemExit("mincore failed")
        return int(np.count_nonzero(pages & 1)) * mmap.PAGESIZE

    def streamed(self, budget: int) -> Result:
        layers = self.build(budget)
        return self.measure(layers, lambda: (layers[0].cache_stats or moeq.CacheStats(*[0] * 6)).bytes_read)

    def mapped(self, budget: int) -> Result:
        lru = Lru(self.sizes, budget)

        def drop_oldest(layer: int, ids: Routing) -> None:
            for old_layer, expert in lru.use(layer, ids):
                for bank in self.banks[old_layer]:
                    self.drop_pages(bank.data[expert].ctypes.data, bank.data[expert].nbytes)

        self.drop_pages()
        result = self.measure(self.build(repack=False), lambda: lru.bytes_read, drop_oldest)
        self.drop_pages()
        return result


def footprint(path: Path, trace: Routing | None, threads: int | None, budget: int) -> tuple[bytes, int, int]:
    """For a process of its own: the digest of a streamed run, its peak memory, and what it leaves in the page cache."""
    model = Model(path, trace, threads)
    model.drop_pages()
    digest = model.digest(model.build(budget))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    return digest, peak, model.cached_bytes()


def medians(results: list[Result]) -> Result:
    return Result(*map(median, zip(*map(astuple, results), strict=True)))


def plot(rates: dict[float, tuple[float, float]], resident: float, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, percents = figure.subplots(), [100 * share for share in rates]
    axes.axhline(resident, color="black", linestyle=":", label="all in memory")
    for index, (label, color) in enumerate([("streamed", "tab:red"), ("mapped, with an LRU", "tab:gray")]):
        axes.plot(percents, [pair[index] for pair in rates.values()], "o-", color=color, label=label)
    axes.set(xlabel="budget, in % of the experts", ylabel="tokens a second", ylim=0, xlim=0)
    axes.legend(frameon=False, loc="center left")
    save_svg(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file whose experts fit in memory")
    parser.add_argument("--trace", nargs=2, metavar=("NPZ", "NAME"), help="ids of shape [tokens, layers, k]")
    parser.add_argument("--shares", nargs="+", type=float, default=[0.03, 0.1, 0.25, 0.5], help="of the experts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    trace = np.load(arguments.trace[0])[arguments.trace[1]] if arguments.trace else None
    model = Model(arguments.model, trace, arguments.threads)
    in_memory, rates, resident_rates = model.build(), {}, []
    print(
        "| Budget | Peak over it, MiB | Page cache, MiB | Disk, GB/s | Read, of an LRU's | Tokens/s | Of the bound |",
        end="",
    )
    print(" Over the mapping | Prompt, tokens/s | Of the bound | Over the mapping | Stolen |\n|" + "--:|" * 12)
    for share in arguments.shares:
        budget = int(share * model.total)
        model.drop_pages()  # The other process cannot drop those that this one has mapped.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            digest, peak, cached = apart.submit(footprint, model.path, trace, model.threads, budget).result()
        if digest != model.digest(in_memory):
            raise SystemExit(f"with a budget of {share:.0%}, the results are not those of the resident model")
        rounds = [
            (disk_rate(model.path), [model.measure(in_memory), model.streamed(budget), model.mapped(budget)])
            for _ in range(arguments.rounds)
        ]
        resident, ours, mapped = (medians([results[index] for _, results in rounds]) for index in range(3))
        disk = median(rate for rate, _ in rounds)
        rates[share] = 1 / ours.token, 1 / mapped.token
        resident_rates.append(1 / resident.token)
        cells = [f"{share:.0%}", f"{(peak - budget) / 2**20:.0f}", f"{cached / 2**20:.0f}"]
        cells += [f"{1e-9 * disk:.1f}", f"{ours.trace_bytes / mapped.trace_bytes:.2f}"]
        cells += [f"{1 / ours.token:.1f}", f"{ours.token / (ours.token_bytes / disk + resident.token):.2f}"]
        cells += [f"{mapped.token / ours.token:.1f}", f"{PROMPT_TOKENS / ours.prompt:.0f}"]
        cells += [f"{ours.prompt / max(ours.prompt_bytes / disk, resident.prompt):.2f}"]
        print("|", " | ".join([*cells, f"{mapped.prompt / ours.prompt:.1f}", f"{ours.stolen:.0%}"]), "|", flush=True)
    print(
        f"\nIn memory: {median(resident_rates):.1f} tokens/s, and {PROMPT_TOKENS / resident.prompt:.0f} for the prompt."
    )
    if arguments.plot:
        plot(rates, median(resident_rates), arguments.plot)


if __name__ == "__main__":
    main()
