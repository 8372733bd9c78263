"""Models that are larger than their budget. tests/cpp/stream_test.cpp has the cache itself."""

import ctypes
import errno
import json
import mmap
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import families
import moeq
from llama_models import SMALL, Shape, write_model
from models import Model
from moeq.transformers import from_pretrained
from releases import LAYOUTS, logits, release_of

MIB = 1 << 20


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    library = tmp_path_factory.mktemp("mocks") / "mocks.so"
    source = Path(__file__).with_name("system_mocks.c")
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return str(library)


@pytest.fixture
def with_memory(mocks, tmp_path):
    """The environment of a machine that has so many bytes available."""

    def environment(available):
        (tmp_path / "meminfo").write_text(f"MemTotal: 1 kB\nMemAvailable: {available >> 10} kB\n")
        return {"LD_PRELOAD": mocks, "MOCK_MEMINFO": str(tmp_path / "meminfo")}

    return environment


def python(script, *arguments, **environment):
    """What the script prints, as JSON."""
    command = [sys.executable, "-c", "import json, os, sys, moeq, numpy as np\n" + textwrap.dedent(script)]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, check=False, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def drop_from_page_cache(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def in_page_cache(path):
    data = np.memmap(path, mode="r")
    pages = np.zeros(-(-data.size // mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mincore(data.ctypes, ctypes.c_size_t(data.size), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.mark.parametrize("split", [{}, {"split_max_tensors": 2}])
def test_a_budget_changes_no_bit(model, tmp_path, split):
    checkpoint = moeq.Checkpoint(model.write(tmp_path / "model.gguf", **split))
    context = moeq.Context(ram_budget="150K")
    for number in checkpoint.moe_layers:
        streamed, resident = checkpoint.layer(number, context=context), checkpoint.layer(number)
        for tokens in (1, 1, 1, 9, 70):
            np.testing.assert_array_equal(streamed(model.tokens(tokens)), resident(model.tokens(tokens)))
    assert "streamed" in streamed.explain(1) and resident.experts.cache_stats is None
    stats = context.cache_stats
    assert stats == streamed.experts.cache_stats and 0 < stats.held_bytes <= stats.budget == 150_000
    assert 0 < stats.hit_rate < 1 and stats.bytes_read > stats.budget


def test_a_share_of_the_experts_streams_with_a_mask(model, model_file):
    checkpoint, x = moeq.Checkpoint(model_file), model.tokens(30)
    arguments = x, np.arange(60).reshape(30, 2) % 4, np.ones((30, 2), np.float32)
    streamed, resident = (
        checkpoint.experts(0, expert_map=[5, 1, 1, 3], context=moeq.Context(ram_budget=budget))
        for budget in (100_000, None)
    )
    for mask in (None, np.array([False, True, False, False])):
        np.testing.assert_array_equal(streamed(*arguments, mask=mask), resident(*arguments, mask=mask))


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4", "deepseek_v3"])
def test_transformers_streams_a_family(tmp_path, name):
    families.save(name, families.build(name), tmp_path)
    context = moeq.Context(ram_budget="600K")
    assert torch.equal(logits(from_pretrained(tmp_path, context=context)), logits(from_pretrained(tmp_path)))
    assert context.cache_stats.streamed_bytes > context.cache_stats.budget and context.cache_stats.misses > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transformers_streams_a_quantized_release(tmp_path, layout):
    release_of(layout).write(tmp_path)
    context = moeq.Context(ram_budget="300K")
    streamed, want = from_pretrained(tmp_path, context=context), logits(from_pretrained(tmp_path))
    assert all(torch.equal(logits(streamed), want) for _ in range(3)) and context.cache_stats.misses > 0


STATS = """
    layer = moeq.Checkpoint(sys.argv[1]).layer(0)
    layer(np.ones(layer.hidden_size, np.float32))
    stats = layer.experts.cache_stats
    print(json.dumps(stats and stats.budget))
"""


def test_by_default_a_model_streams_only_if_it_does_not_fit(model_file, with_memory):
    assert python(STATS, model_file, **with_memory(1 * MIB)) is None
    assert python(STATS, model_file, **with_memory(250 << 10)) == 200 << 10
    assert python(STATS, model_file, **with_memory(1 * MIB), LOCAL_WORLD_SIZE="4") == MIB // 4 // 5 * 4
    assert python(STATS, model_file, MOEQ_RAM_BUDGET="0.5 MiB") == MIB // 2


def test_mistakes_are_named(model_file, monkeypatch, tmp_path):
    checkpoint = moeq.Checkpoint(model_file)
    with pytest.raises(ValueError, match="ram_budget, and repack is off"):
        checkpoint.layer(0, context=moeq.Context(ram_budget=MIB), repack=False)
    with pytest.raises(ValueError, match="ram_budget, and repack is off"):
        checkpoint.experts(0, context=moeq.Context(ram_budget=MIB), repack=False)
    floats = moeq.Checkpoint(Model(formats=("f16",) * 3).write(tmp_path / "floats.gguf"))
    with pytest.raises(moeq.UnsupportedError, match="format cannot change them"):
        floats.experts(0, "q8_0", context=moeq.Context(ram_budget=MIB))
    for budget in ("much", -1, 0, 1.5):
        with pytest.raises(ValueError, match=r"size|ram_budget"):
            moeq.Context(ram_budget=budget)
    monkeypatch.setenv("MOEQ_RAM_BUDGET", "24 apples")
    with pytest.raises(ValueError, match="MOEQ_RAM_BUDGET: '24 apples' is not a size"):
        checkpoint.layer(0)


@pytest.mark.parametrize(
    ("fate", "error"), [("short", None), ("end", errno.EIO), (errno.EIO, errno.EIO), (errno.ENOSPC, errno.ENOSPC)]
)
def test_a_failed_read_names_the_file_and_the_next_call_succeeds(model_file, mocks, fate, error):
    script = """
        checkpoint, x = moeq.Checkpoint(sys.argv[1]), np.random.default_rng(0).standard_normal((40, 256), np.float32)
        layer, failures = checkpoint.layer(0, context=moeq.Context(ram_budget=150_000)), []
        for tokens in (x[:1], x):
            os.environ["MOCK_READS"] = sys.argv[2]
            try:
                assert np.array_equal(layer(tokens), checkpoint.layer(0)(tokens))
            except OSError as error:
                failures.append([error.errno, sys.argv[1] in error.strerror])
            del os.environ["MOCK_READS"]
            assert np.array_equal(layer(tokens), checkpoint.layer(0)(tokens))
        print(json.dumps(failures))
    """
    assert python(script, model_file, fate, LD_PRELOAD=mocks) == ([[error, True]] * 2 if error else [])


@pytest.mark.parametrize("change", ["cut short", "replaced"])
def test_a_file_that_changes_between_layers_is_named(model, tmp_path, change):
    path, context = model.write(tmp_path / "model.gguf"), moeq.Context(ram_budget=MIB)
    checkpoint = moeq.Checkpoint(path)
    first = checkpoint.layer(0, context=context)
    if change == "replaced":
        Model(formats=("q8_0",) * 3).write(tmp_path / "other.gguf").replace(path)
    else:
        os.truncate(path, 100)
    for use in (lambda: first(model.tokens()), lambda: checkpoint.layer(2, context=context)):
        with pytest.raises(moeq.FileFormatError, match=f"model.gguf: was {change} while in use"):
            use()


def test_no_way_of_dropping_a_layer_or_a_cache_hangs(model_file):
    script = """
        import signal, threading
        signal.alarm(60)
        checkpoint, context = moeq.Checkpoint(sys.argv[1]), moeq.Context(ram_budget=150_000)
        x = np.random.randn(6000, 256).astype(np.float32)
        checkpoint.layer(0, context=context)(x[:1])
        if (child := os.fork()) == 0:
            signal.alarm(60)
            del context
            os._exit(0)
        layer = checkpoint.layer(0, context=context)
        def call():
            while True:
                layer(x)
        threading.Thread(target=call, daemon=True).start()
        for _ in range(30):
            checkpoint.layer(2, context=context)
        print(os.waitpid(child, 0)[1])
    """
    assert python(script, model_file) == 0


def test_a_relative_path_outlasts_the_working_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = moeq.Checkpoint(model.write(Path("model.gguf")))
    monkeypatch.chdir("/")
    layer = checkpoint.layer(0, context=moeq.Context(ram_budget=MIB))
    np.testing.assert_array_equal(layer(model.tokens()), checkpoint.layer(0)(model.tokens()))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """115 MiB, nearly all of it experts."""
    path = tmp_path_factory.mktemp("large") / "model.gguf"
    yield write_model(path, shape=Shape(layers=4, inner=512, experts=60, top_k=8))
    shutil.rmtree(path.parent)


def test_memory_and_the_page_cache_stay_near_the_budget(large):
    script = """
        def peak():
            return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if "VmHWM" in line)
        before, context, checkpoint = peak(), moeq.Context(ram_budget=28 << 20), moeq.Checkpoint(sys.argv[1])
        layers = [checkpoint.layer(number, context=context) for number in checkpoint.moe_layers]
        for tokens in (256, *[1] * 30, 256):
            for layer in layers:
                layer(np.random.randn(tokens, 512).astype(np.float32))
        print(json.dumps([peak() - before, context.cache_stats.bytes_read]))
    """
    drop_from_page_cache(large)
    can_drop = in_page_cache(large) == 0
    grown, read = python(script, large, OMP_NUM_THREADS="2")
    assert grown < (28 + 32) * MIB and read > large.stat().st_size
    if not can_drop:
        pytest.skip("this file system keeps its files in memory")
    assert in_page_cache(large) < large.stat().st_size // 3


def test_the_commands_take_a_budget(cli, qwen, with_memory):
    report = json.loads(cli("bench", qwen, "--ram-budget", "2M", "--tokens", 1, "--seconds", 0.05, "--json").stdout)
    assert report["ram_budget"] == 2_000_000 and 0 < report["results"][0]["hit_rate"] < 1
    assert report["results"][0]["bytes_read"] > 0
    assert "is not a size" in cli("bench", qwen, "--ram-budget", "lots", status=2).stderr
    cli("verify", qwen, "--ram-budget", "2M", "--tokens", 4)

    report = json.loads(cli("inspect", qwen, "--json", "--context", 1, env=os.environ | with_memory(5 * MIB)).stdout)
    assert report["fits"] is False and 0 < report["streaming"]["ram_budget"] < 4 * MIB
    assert report["streaming"]["disk_rate"] > 0 and report["estimate"]["generation"] > 0
    assert re.search(r"stream   a budget of 2.0 MiB holds 2\d%", cli("inspect", qwen, "--ram-budget", "2MiB").stdout)


@pytest.mark.parametrize("arguments", [(), ("--watch",)])
def test_llama_cpp_gives_the_same_logits_under_a_budget(run, qwen, build_dir, arguments):
    streamed = run(qwen, *arguments, start=(build_dir / "moeq", "exec", "--ram-budget", "2MiB", "--"))
    np.testing.assert_array_equal(streamed.logits, run(qwen, *arguments).logits)
    assert f"and streams {3 * SMALL.layers} of experts" in streamed.log
    assert re.search(r"found [\d.]+% of the experts in the cache, and read \d+ MiB", streamed.log)
    assert re.search(r"budget of 2 MiB .* the disk allows about [\d.]+ tokens/s", streamed.log)


def test_llama_cpp_streams_a_model_that_does_not_fit_and_never_reads_it_whole(run, large, with_memory):
    drop_from_page_cache(large)
    can_drop = in_page_cache(large) == 0
    streamed = run(large, **with_memory(40 * MIB))
    assert "with a budget of 32 MiB" in streamed.log
    assert not can_drop or in_page_cache(large) < large.stat().st_size // 2
    np.testing.assert_array_equal(streamed.logits, run(large).logits)


def test_llama_cpp_is_told_that_a_budget_needs_a_mapping(cli, programs, qwen, tmp_path):
    done = cli("exec", "--ram-budget=2M", programs / "run_model", qwen, tmp_path / "logits", "--no-mmap", status=1)
    assert "Leave out --no-mmap" in done.stderr
