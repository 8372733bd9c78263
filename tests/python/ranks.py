"""What each rank of test_distributed.py does: `ranks.py SCENARIO FOLDER`. It prints what it found, as JSON."""

import datetime
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import moeq
import moeq.distributed

TIMEOUT = 4


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def routing(tokens, experts, hidden, dtype=torch.float32):
    ids = torch.randint(-1, experts, (tokens, 3))
    return torch.randn(tokens, hidden).to(dtype), ids, torch.rand(tokens, 3)


def error_of(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def compare(folder, rank, ranks):
    checkpoint = moeq.Checkpoint(folder / "model.gguf")
    checkpoint.experts(0, expert_map=[0], threads=1)  # so that one-time costs are not counted
    before = resident_bytes()
    spread = moeq.distributed.Experts.from_checkpoint(checkpoint, 0, threads=1)
    found = {"bytes": resident_bytes() - before, "held": spread.local.num_experts, "errors": []}
    whole = checkpoint.experts(0, threads=1)
    sizes = whole.num_experts, whole.hidden_size

    def check(module, single, x, *others):
        y, want = module(x, *others), single(x, *others[:2], mask=others[2] if others[2:] else None)
        assert (y.shape, y.dtype) == (want.shape, want.dtype)
        found["errors"].append([str(x.dtype), float((y - want).float().norm() / (want.float().norm() + 1e-30))])

    torch.manual_seed(rank)
    check(spread, whole, *routing(5 + 30 * rank, *sizes))
    check(spread, whole, *routing(rank, *sizes, torch.bfloat16))  # the first rank has no tokens of its own
    check(spread, whole, *routing(0, *sizes))
    check(spread, whole, *routing(4, 2, sizes[1]))  # and here the others are sent none
    check(spread, whole, *(t[None] for t in routing(6, *sizes)), torch.arange(sizes[0]) % 2 == 0)
    lone = checkpoint.experts(0, expert_map=[0], threads=1)  # fewer experts than ranks
    check(moeq.distributed.Experts(None if rank else lone, 1, sizes[1]), lone, *routing(4, 1, sizes[1]))

    x, ids, weights = routing(2, *sizes)
    found["bad_id"] = error_of(lambda: spread(x, ids + 99 * (rank == 1), weights))
    found["other_type"] = error_of(lambda: spread(x.half() if rank else x, ids, weights))
    check(spread, whole, x, ids, weights)
    return found


def lose_a_rank(how):
    def scenario(folder, rank, ranks):
        group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
        spread = moeq.distributed.Experts.from_checkpoint(moeq.Checkpoint(folder / "model.gguf"), 0, group, threads=1)
        inputs = routing(4, spread.num_experts, spread.hidden_size)
        dist.barrier()
        spread(*inputs)
        dist.barrier()
        if rank == ranks - 1:
            os.kill(os.getpid(), how)
        start = time.monotonic()
        return {"error": error_of(lambda: spread(*inputs)), "timed_out": time.monotonic() - start >= TIMEOUT - 0.1}

    return scenario


if __name__ == "__main__":
    scenarios = {"compare": compare, "kill": lose_a_rank(signal.SIGKILL), "freeze": lose_a_rank(signal.SIGSTOP)}
    (scenario, folder), rank, ranks = sys.argv[1:], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/store-{scenario}-{ranks}", rank=rank, world_size=ranks)
    print(json.dumps(scenarios[scenario](Path(folder), rank, ranks)), flush=True)
    os._exit(0)  # a group that has lost a rank cannot be shut down in good order
