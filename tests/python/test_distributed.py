"""moeq.distributed, with several processes on loopback. ranks.py is their program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from llama_models import Shape, write_model

SHAPE = Shape(layers=1, hidden=1024, inner=2048, experts=11)
EXPERT_BYTES = 3 * SHAPE.hidden * SHAPE.inner * 34 // 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(write_model(tmp_path_factory.mktemp("ranks") / "model.gguf", formats=["q8_0"] * 3, shape=SHAPE)).parent


def run(scenario, folder, ranks, survivors):
    """Not under torchrun, which would stop the others itself when one is lost."""
    command = [sys.executable, Path(__file__).with_name("ranks.py"), scenario, folder]
    environment = {**os.environ, "WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, env={**environment, "RANK": str(rank)})
        for rank in range(ranks)
    ]
    try:
        return [json.loads(process.communicate(timeout=120)[0]) for process in processes[:survivors]]
    finally:
        for process in processes:
            with process:
                process.kill()


@pytest.mark.parametrize("shares", [[6, 5], [4, 4, 3]])
def test_ranks_match_one_process_and_hold_their_share(folder, shares):
    found = run("compare", folder, len(shares), len(shares))
    assert [rank["held"] for rank in found] == shares
    for number, rank in enumerate(found):
        assert 0.9 < rank["bytes"] / (rank["held"] * EXPERT_BYTES) < 1.25
        assert len(rank["errors"]) == 7
        assert all(error < {"torch.float32": 1e-6, "torch.bfloat16": 1e-3}[dtype] for dtype, error in rank["errors"])
        assert rank["bad_id"].startswith("ValueError: ids must be" if number == 1 else "RuntimeError: rank 1 gave")
        assert "the same type" in rank["other_type"]


def test_a_killed_rank_gives_the_others_an_error(folder):
    for rank in run("kill", folder, 3, survivors=2):
        assert rank["error"] is not None


def test_a_silent_rank_gives_the_other_an_error_at_the_timeout(folder):
    (rank,) = run("freeze", folder, 2, survivors=1)
    assert rank["timed_out"] and "Timed out" in rank["error"]
