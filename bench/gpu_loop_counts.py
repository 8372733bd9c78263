"""Count the instructions in the main loops of the CUDA kernels, and compare them with the recorded ones.

A product's decoding is every instruction of its loop that the weights of a matrix instruction depend on, loads and
scales included. The exit status is 1 if a kernel spills, has gained instructions or is not on record. `--record`
accepts the present counts.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from machine_code import Code, tool

RECORD = Path(__file__).with_suffix(".txt")
MULTIPLY = re.compile(r"[HIQO]G?MMA|IDP\.4A|FFMA")
# A lane's share of a chunk: 32 columns of four rows.
WEIGHTS_PER_TURN = 128
LEEWAY = 0.02


class Counts(NamedTuple):
    loop: int
    decoding: int
    spills: int


def installed(package: str, ending: str) -> Path:
    return next(Path(file.locate()) for file in importlib.metadata.files(package) or () if str(file).endswith(ending))


def kernels(path: Path) -> Iterator[tuple[str, str, Code]]:
    """The architecture, the name and the instructions of each kernel in an object file."""
    listing = subprocess.check_output(
        [installed("nvidia-cuda-cuobjdump", "bin/cuobjdump"), "-sass", path],
        text=True,
        env={"NVDISASM_PATH": str(installed("nvidia-cuda-nvdisasm", "bin/nvdisasm").parent)},
    )
    for part in listing.split("code for ")[1:]:
        functions = [function.split(maxsplit=1) for function in part.split("Function :")[1:]]
        names = tool("cxxfilt", text="\n".join(name for name, _ in functions)).splitlines()
        for name, (_, body) in zip(names, functions, strict=True):
            lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", body, re.M)
            short = re.sub(r"^void |moeq::(cuda|format)::|\(moeq.*| |\(int\)", "", name)
            yield part.split()[0].rstrip("af"), short, [(int(address, 16), text) for address, text in lines]


def main_loop(code: Code) -> list[str]:
    """The shortest loop around all the matrix instructions, or without those around the most multiplications."""
    products = [address for address, text in code if "MMA" in text] or [a for a, text in code if MULTIPLY.search(text)]
    branches = ((re.search(r"BRA\S* .*?0x([0-9a-f]+)$", text), address) for address, text in code)
    loops = [(int(found[1], 16), end) for found, end in branches if found and int(found[1], 16) < end]
    last = max(address for address, text in code if "EXIT" in text)  # slow paths follow, and jump back
    start, end = max(
        (loop for loop in loops if loop[1] < last),
        key=lambda loop: (sum(loop[0] <= address <= loop[1] for address in products), loop[0] - loop[1]),
    )
    return [text for address, text in code if start <= address <= end]


def registers(operand: str, count: int = 1) -> set[str]:
    found = re.findall(r"\bR(\d+)(\.64)?", operand)
    return {f"R{int(first) + i}" for first, pair in found for i in range(2 if pair else count)}


def decoding(loop: list[str]) -> int:
    """Follows the A operands backwards through the loop."""
    wanted: set[str] = set()
    count = 0
    for text in reversed(loop):
        condition, name, rest = re.fullmatch(r"(@\S+ )?(\S+) ?(.*)", text).groups()  # type: ignore[union-attr]
        operands = [operand for operand in rest.split(", ") if not re.fullmatch(r"!?U?P[T\d]", operand)] or [""]
        if "MMA" in name:
            wanted |= registers(operands[1], 4)
            continue
        width = 4 if ".128" in name else 2 if ".64" in name or "WIDE" in name else 1
        written = registers(operands[0], width) if operands[0].startswith("R") and "SETP" not in name else set()
        if written & wanted:
            count += 1
            wanted = (wanted if condition else wanted - written) | registers(", ".join(operands[1:]))
    return count


def count(name: str, code: Code) -> Counts:
    loop = main_loop(code)
    spills = sum(bool(re.search(r"\b(STL|LDL)\b", text)) for _, text in code)
    # The longest runs have their decoding twice, and int8 passes its weights through memory.
    return Counts(len(loop), decoding(loop) if re.search(r"Bf16Product<\w+,(32|64)>", name) else 0, spills)


def kernels_of_build(build: Path) -> dict[str, Code]:
    """By architecture and name."""
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda path: list(kernels(path)), (build / "src/cuda").rglob("formats_*.cu.o"))
    return dict(sorted((f"{architecture} {name}", code) for part in parts for architecture, name, code in part))


def complaints(now: dict[str, Counts], record: Path = RECORD) -> Iterator[str]:
    lines = (line.split(maxsplit=2) for line in record.read_text().splitlines()[1:])
    recorded = {name: (int(loop), int(decoded)) for loop, decoded, name in lines}
    for name, counts in now.items():
        if counts.spills != 0:
            yield f"{name}: {counts.spills} instructions spill"
        if name not in recorded:
            yield f"{name}: not on record"
        elif any(new > old * (1 + LEEWAY) for new, old in zip(counts[:2], recorded[name], strict=True)):
            yield f"{name}: {counts.loop} instructions of which {counts.decoding} decode, from {recorded[name]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with CUDA")
    parser.add_argument("--record", action="store_true", help="write the record; build for 80, 90a and 120f first")
    arguments = parser.parse_args()
    now = {name: count(name, code) for name, code in kernels_of_build(arguments.build).items()}
    if not now:
        parser.error("this folder holds no CUDA kernels")
    if arguments.record:
        heading = f"# Instructions in the main loop, and those of them that decode its {WEIGHTS_PER_TURN} weights\n"
        RECORD.write_text("".join([heading, *(f"{c.loop} {c.decoding} {name}\n" for name, c in now.items())]))
    found = list(complaints(now))
    print(*found, f"{len(now)} loops counted, {len(found)} worse or changed", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
