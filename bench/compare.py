"""Time moeq and its peers in turn, and write the table and chart of docs/performance.md.

Each peer is given as its source tree and a build of it for this CPU, with shared libraries.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from report import Case, table, write_docs
from timers import Timer, compile_peer_layer

ROOT = Path(__file__).resolve().parents[1]
FORMATS = ["q4_0", "q4_k", "q5_0", "q5_k", "q6_k", "q8_0", "mxfp4", "iq2_xxs", "f16", "bf16", "f32"]
TURN_SECONDS = "0.06"
TRIAL_ROUNDS = 2
OUT_OF_THE_RACE = 1.35  # a peer's mode that is this much slower than the best in every trial round is dropped


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ik", nargs=2, type=Path, metavar=("SOURCE", "BUILD"), help="ik_llama.cpp")
    parser.add_argument("--ggml", nargs=2, type=Path, metavar=("SOURCE", "BUILD"), help="llama.cpp")
    parser.add_argument("--moeq", type=Path, default=ROOT / "build/release/moeq")
    parser.add_argument("--shape", default="qwen3-30b", help="as for `moeq bench`")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512])
    parser.add_argument("--threads", type=int, help="default: moeq's")
    parser.add_argument("--skew", type=float, default=0, help="Zipf exponent of the routing")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each program gets at each token count")
    parser.add_argument("--no-repack", action="store_true", help="compare on the source bytes")
    parser.add_argument("--print-only", action="store_true", help="leave the docs as they are")
    arguments = parser.parse_args()
    if not (arguments.ik or arguments.ggml):
        parser.error("name a peer with --ik or --ggml")
    if arguments.rounds < 1 or min(arguments.tokens) < 1:
        parser.error("--rounds and --tokens must be positive")
    return arguments


def race(ours: Timer, peers: list[Timer], format: str, tokens: int, rounds: int) -> Case:
    """Everyone takes short turns, so that whatever disturbs the machine disturbs them all."""
    times: dict[Timer, list[float]] = {peer: [] for peer in peers}
    mine, ceilings = [], []
    for number in range(rounds):
        if number == TRIAL_ROUNDS:
            best = min(max(spent) for spent in times.values())
            peers = [peer for peer in peers if min(times[peer]) < OUT_OF_THE_RACE * best]
        mine.append(ours.ask(tokens))
        for peer in peers:
            answer = peer.ask(tokens)
            if not answer["error"] < 0.05:
                raise SystemExit(f"{peer.name} is wrong for {format}: its error is {answer['error']}")
            times[peer].append(answer["ms"])
        if number % 3 == 0:
            ceilings.append(ours.ask(0))
    fastest = min(peers, key=lambda peer: median(times[peer]))
    return Case(
        format=format,
        tokens=tokens,
        ms=median(answer["ms"] for answer in mine),
        peer=fastest.name,
        peer_ms=median(times[fastest]),
        gbps=median(answer["gbps"] for answer in mine),
        gflops=median(answer["gflops"] for answer in mine),
        read_ceiling=median(answer["read_gbps"] for answer in ceilings),
        arithmetic_ceiling=median(answer["arithmetic"] for answer in ceilings),
    )


def compare(arguments: argparse.Namespace, drivers: dict[str, Path], format: str, sizes: list[int]) -> list[Case]:
    threads, skew = str(arguments.threads), str(arguments.skew)
    command = [str(arguments.moeq), "bench", "--paced", "--seconds", TURN_SECONDS, "--shape", arguments.shape]
    command += ["--format", format, "--threads", threads, "--skew", skew, *["--no-repack"] * arguments.no_repack]
    with ExitStack() as stack:
        ours = stack.enter_context(closing(Timer("moeq", command)))
        peers = []
        for name, driver in drivers.items():
            for mode in ["plain"] if arguments.no_repack else ["plain", "repack"]:
                peer_command = [str(driver), format, *map(str, sizes), threads, mode, skew, TURN_SECONDS]
                peers.append(stack.enter_context(closing(Timer(f"{name} {mode}", peer_command))))
        peers = [peer for peer in peers if peer.available()]
        if not ours.available() or not peers:
            raise SystemExit(f"no peer has {format}")
        return [race(ours, peers, format, tokens, arguments.rounds) for tokens in arguments.tokens]


def main() -> None:
    arguments = parse_arguments()
    info = json.loads(subprocess.check_output([arguments.moeq, "info", "--json"]))
    arguments.threads = arguments.threads or info["threads"]
    if arguments.shape not in info["shapes"]:
        raise SystemExit(f"--shape must be one of {', '.join(info['shapes'])}")
    sizes = [info["shapes"][arguments.shape][key] for key in ("hidden", "intermediate", "experts", "top_k")]

    cases: list[Case] = []
    with tempfile.TemporaryDirectory() as folder:
        given = {"ik_llama.cpp": arguments.ik, "ggml": arguments.ggml}
        drivers = {name: Path(folder, name) for name, paths in given.items() if paths}
        for name, driver in drivers.items():
            source, build = given[name]
            compile_peer_layer(source, build, driver, ik=name == "ik_llama.cpp")
        for format in arguments.formats:
            measured = compare(arguments, drivers, format, sizes)
            print(format, *(f"{case.ratio:.2f}" for case in measured), file=sys.stderr)
            cases += measured

    routing = f"Zipf routing, exponent {arguments.skew:g}" if arguments.skew else "uniform routing"
    setting = f"{arguments.shape}, {routing}{', not repacked' * arguments.no_repack}, {arguments.threads} threads"
    caption = f"{setting}, {info['isa']} path, {info['cpu']}"
    print(table(cases, caption))
    if not arguments.print_only:
        write_docs(ROOT / "docs", cases, caption)


if __name__ == "__main__":
    main()
