"""Time whole models in llama-bench: as it comes, with the plug-in, and ik_llama.cpp's."""

import argparse
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

# llama-bench runs each value of a list. The best mode of each program counts, for prompts and for generation apart.
LLAMA_CPP_MODES = [["-fa", "on,off"]]
IK_MODES = [["-fa", "1"], ["-fa", "1", "-rtr", "1"], ["-fa", "0", "-rtr", "1"], ["-fa", "1", "-rtr", "1", "-muge", "1"]]


@dataclass
class Program:
    name: str
    command: list[str]
    modes: list[list[str]]
    rates: dict[tuple[int, bool, bool], list[float]] = field(default_factory=dict)
    peaks: list[int] = field(default_factory=list)

    def take_turn(self, arguments: list[str]) -> None:
        for index, mode in enumerate(self.modes):
            command = [*self.command, *arguments, *mode, "-o", "json"]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            assert process.stdout is not None
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            if status != 0 or ("exec" in self.command) != ("moeq: active" in output):
                raise SystemExit(f"{self.name} failed:\n{output}")
            self.peaks.append(usage.ru_maxrss)
            for result in results_in(output):
                key = (index, bool(result["flash_attn"]), result["n_prompt"] != 0)
                self.rates.setdefault(key, []).extend(result["samples_ts"])

    def best(self, prompt: bool) -> float:
        return max(median(rates) for key, rates in self.rates.items() if key[2] == prompt)


def results_in(output: str) -> list[dict[str, Any]]:
    """Log lines come between the objects."""
    return [json.loads(text) for text in re.findall(r'\{\s*"build_commit".*?\}', output, re.S)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--moeq", default="build/release/moeq", help="the command, built with the plug-in")
    parser.add_argument("--llama-bench", required=True, help="llama.cpp's, built for this CPU")
    parser.add_argument("--ik-llama-bench", help="ik_llama.cpp's, built for this CPU")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each program gets")
    arguments = parser.parse_args()
    print("| Model | Program | Prompt, tokens/s | Ratio | Generation, tokens/s | Ratio | Peak memory, MiB |")
    print("| --- | --- |" + " --: |" * 5)
    for model in arguments.models:
        ours = Program("with moeq", [arguments.moeq, "exec", "--", arguments.llama_bench], LLAMA_CPP_MODES)
        programs = [ours, Program("llama.cpp", [arguments.llama_bench], LLAMA_CPP_MODES)]
        if arguments.ik_llama_bench:
            programs.append(Program("ik_llama.cpp", [arguments.ik_llama_bench], IK_MODES))
        for _ in range(arguments.rounds):
            for program in programs:
                program.take_turn(["-m", str(model), "-t", arguments.threads, "-p", "512", "-n", "64", "-r", "2"])
        for program in programs:
            cells = [model.stem if program is ours else "", program.name]
            for prompt in (True, False):
                ratio = "" if program is ours else f"{ours.best(prompt) / program.best(prompt):.2f}"
                cells += [f"{program.best(prompt):.1f}", ratio]
            print("|", " | ".join([*cells, str(min(program.peaks) >> 10)]), "|", flush=True)


if __name__ == "__main__":
    main()
