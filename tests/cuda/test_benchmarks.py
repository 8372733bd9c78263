"""The benchmarks of a GPU, at sizes that the emulation can run. No time is judged."""

import importlib
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import moeq

pytestmark = pytest.mark.skipif(len(moeq.devices()) == 1, reason="needs a GPU, and a build with CUDA")
SOURCE = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    """Imports one, with other constants."""
    monkeypatch.syspath_prepend(SOURCE / "bench")

    def load(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    return load


def rows_of(output):
    """Those of a table, without its heading."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\| .*", output)[1:]]


def test_the_layers_table_has_a_row_for_each_case_and_count(script, monkeypatch, capsys):
    cases = ["256x32x4x2:q4_k+q8_0", "128x128x2x1:fp8_block:fp8"]
    command = Path(os.environ.get("MOEQ_BUILD_DIR", SOURCE / "build/dev"), "moeq")
    monkeypatch.setattr(
        sys, "argv", ["gpu.py", f"--moeq={command}", "--rounds=1", "--cases", *cases, "--tokens", "1", "9"]
    )
    script("gpu", CEILING_SIDE=64).main()
    rows = rows_of(capsys.readouterr().out)
    assert [row[:2] for row in rows] == [[case, tokens] for case in cases for tokens in ("1", "9")]
    assert all(len(row) == 9 and float(row[2]) > 0 and row[6] == "" and len(row[8].split()) == 5 for row in rows)


def test_pytorch_has_a_dense_layer_too(script):
    assert script("gpu").torch_layer({"hidden": 64, "intermediate": 32, "experts": 0, "top_k": 1}, 3) > 0


def test_a_race_gives_medians_and_refuses_a_wrong_peer(script):
    def timer(*times, error=0.0):
        answers = iter(times)
        return SimpleNamespace(ask=lambda tokens: {"ms": next(answers), "error": error})

    race = script("gpu").race
    mine, theirs = race(timer(3, 1, 2), timer(9, 7, 5), tokens=1, rounds=3)
    assert (mine["ms"], theirs) == (2, 7)
    with pytest.raises(SystemExit, match="ggml is wrong"):
        race(timer(1), timer(1, error=float("nan")), tokens=1, rounds=1)


def test_the_hybrid_table_has_a_row_for_each_count(script, capsys):
    sizes = {"EXPERTS": 4, "INNER": 256, "HIDDEN": 256, "TOP_K": 2}
    script("hybrid", **sizes, TOKENS=(1, 9), STREAMED_TOKENS=(9,), CALLS=2).main()
    output = capsys.readouterr().out
    assert "Streaming every expert for 9 tokens" in output and re.search(r"by default, .*stream", output)
    rows = rows_of(output)
    assert [row[0] for row in rows] == ["1", "9"] and all(len(row) == 6 and float(row[3]) > 0 for row in rows)
