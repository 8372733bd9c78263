"""`exec`, `compare`, `info` and `inspect`, as someone who has llama.cpp meets them."""

import json
import math
import os
import pty
import signal
import subprocess
import sys

import gguf
import numpy as np
import pytest

from llama_models import Shape, write_model
from models import Model

ERROR = 2

# It loads the real llama.cpp, so that the plug-in has work, and reports speeds that tell which side it is.
BENCH = """#!{python}
import json, os, subprocess, sys
words = sys.argv[1:]
if "--list-devices" in words:
    words = ["-m", {model!r}, "-d", "0"]
value = lambda flag: words[words.index(flag) + 1]
print("llama-bench: benchmark 1/2: depth run 1/3", file=sys.stderr, flush=True)
if subprocess.run([{run_model!r}, value("-m"), os.devnull]).returncode != 0:
    sys.exit(1)
rates = [1, 30, 20] if "LD_PRELOAD" in os.environ else [8, 1, 9]
shared = dict(n_threads=2, n_depth=int(value("-d")))
tests = [dict(shared, n_gen=0, samples_ts=[10 * r for r in rates]), dict(shared, n_gen=32, samples_ts=rates)]
print(json.dumps(tests))
"""


@pytest.fixture(scope="module")
def run_model(build_dir):
    program = build_dir / "tests/ggml/run_model"
    if not program.exists():
        pytest.skip("needs a build with MOEQ_TEST_PLUGIN")
    return program


@pytest.fixture
def on_path(tmp_path):
    """Puts a script on an empty PATH, and returns the environment."""

    def install(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
        return {"PATH": str(tmp_path)}

    return install


@pytest.fixture
def with_bench(on_path, run_model, qwen):
    return on_path("llama-bench", BENCH.format(python=sys.executable, run_model=str(run_model), model=str(qwen)))


@pytest.fixture
def static_llama(tmp_path):
    """It has the message by which ggml's loader is known, which the next test holds to the real one."""
    source = '#include <stdio.h>\nint main(void) { puts("%s: failed to find ggml_backend_init in %s"); }'
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "llama-server"], input=source, text=True, check=True)
    return tmp_path / "llama-server"


def test_ggmls_loader_has_the_message_that_marks_a_static_build(cli, run_model, build_dir):
    library = run_model.parent / "llama.cpp/bin/libggml.so"
    assert b"failed to find ggml_backend_init in" in library.read_bytes()
    assert cli("exec", build_dir / "moeq", "--version").stderr == ""


@pytest.mark.usefixtures("run_model")
@pytest.mark.parametrize("between", [(), ("sh", "-c", '"$0"; exit $?')])
def test_a_static_build_is_told_once_and_runs_unless_moeq_is_required(cli, static_llama, between):
    told = cli("exec", *between, static_llama)
    assert told.stdout != "" and told.stderr.count("\n") == 1
    assert "llama-server has ggml linked into it" in told.stderr and "BUILD_SHARED_LIBS=ON" in told.stderr
    required = cli("exec", "--require", *between, static_llama, status=ERROR)
    assert (required.stdout, required.stderr) == ("", told.stderr)


@pytest.mark.usefixtures("run_model")
def test_a_fork_with_no_interface_for_plugins_is_told(cli, tmp_path):
    fork = tmp_path / "libllama.so"
    source = "void llama_backend_init(void) {}"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", fork], input=source, text=True, check=True)
    script = f'LD_PRELOAD="$LD_PRELOAD:{fork}" exec true'
    assert "true has a ggml that takes no plug-ins" in cli("exec", "sh", "-c", script).stderr


def test_require_fails_if_the_plugin_took_nothing(cli, run_model, qwen, tmp_path):
    assert "active" in cli("exec", "--require", run_model, qwen, os.devnull).stderr
    assert "took nothing in 'true'" in cli("exec", "--require", "true", status=ERROR).stderr
    assert cli("exec", "--require", "sh", "-c", "exit 7", status=7).stderr == ""
    # llama.cpp repacks Q4_0 itself, on any processor with vectors.
    model = write_model(tmp_path / "model.gguf", formats=["q4_0"] * 3)
    nothing = {"MOEQ_REPACK": "0", "MOEQ_ATTENTION": "0"}
    said = cli("exec", "--require", run_model, model, tmp_path / "logits", env=nothing, status=ERROR).stderr
    assert "took no part of this model" in said and (tmp_path / "logits").stat().st_size == 0


def start_required(build_dir, tmp_path, script, after_fork):
    """`after_fork` is C that both processes run as they leave fork(), to put them in an unlucky order."""
    source = """
        #include <dlfcn.h>
        #include <signal.h>
        #include <stdlib.h>
        #include <unistd.h>
        pid_t fork(void) {
            unsetenv("LD_PRELOAD");
            const pid_t parent = getpid(), child = ((pid_t (*)(void))dlsym(RTLD_NEXT, "fork"))();
            AFTER_FORK;
            return child;
        }"""
    compiler = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-DAFTER_FORK={after_fork}", "-xc", "-"]
    subprocess.run([*compiler, "-o", tmp_path / "fork.so", "-ldl"], input=source, text=True, check=True)
    command = [build_dir / "moeq", "exec", "--require", "sh", "-c", script]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env={**os.environ, "LD_PRELOAD": tmp_path / "fork.so"})


@pytest.mark.usefixtures("run_model")
@pytest.mark.parametrize("after_fork", ["", "if (child) sleep(1)"], ids=["prompt parent", "late parent"])
def test_require_passes_a_signal_on(build_dir, tmp_path, after_fork):
    script = "trap 'exit 9' TERM; echo ready; while true; do sleep 0.05; done"
    with start_required(build_dir, tmp_path, script, after_fork) as moeq:
        moeq.stdout.readline()
        moeq.send_signal(signal.SIGTERM)
        assert moeq.wait(timeout=30) == 9


@pytest.mark.usefixtures("run_model")
def test_require_leaves_no_program_running_if_it_is_killed_at_the_start(build_dir, tmp_path):
    killed = "if (child) raise(SIGKILL); while (getppid() == parent) usleep(1000)"
    with start_required(build_dir, tmp_path, "echo orphan", killed) as moeq:
        assert (moeq.stdout.read(), moeq.wait()) == (b"", -signal.SIGKILL)


@pytest.mark.usefixtures("run_model")
def test_require_leaves_the_programs_signals_unblocked(cli):
    show = ["grep", "-E", "^Sig(Blk|Ign):", "/proc/self/status"]
    assert cli("exec", "--require", *show, status=ERROR).stdout == subprocess.check_output(show, text=True)


@pytest.mark.usefixtures("run_model")
@pytest.mark.parametrize("environment", [{}, {"OMP_PROC_BIND": "true"}])
def test_the_program_gets_the_cpus_and_signals_that_it_would_have_had(environment, build_dir):
    show = ["grep", "-E", "^(SigIgn|Cpus_allowed):", "/proc/self/status"]
    environment = {**os.environ, **environment}
    plain = subprocess.check_output(show, env=environment)
    script = build_dir / "python/moeq/__main__.py"
    for start in ([build_dir / "moeq"], [sys.executable, "-P", script], [sys.executable, "-m", "moeq"]):
        assert subprocess.check_output([*start, "exec", *show], env=environment) == plain, start


def test_compare_puts_both_sides_next_to_each_other(cli, with_bench, qwen):
    lines = [line.split() for line in cli("compare", "-m", qwen, "-c", 64, env=with_bench).stdout.splitlines()]
    assert " ".join(lines[0]) == "qwen.gguf, 2 threads, 64 tokens of context"
    assert lines[3:5] == [
        ["prompt,", "tokens/s", "80.0", "200", "2.50x"],
        ["generation,", "tokens/s", "8.00", "20.0", "2.50x"],
    ]
    report = json.loads(cli("compare", qwen, "--json", "-t", 1, "--", "-d", 7, "-ctk", "q8_0", env=with_bench).stdout)
    assert (report["context"], report["ratios"]["generation"], report["moeq"]["prompt"]) == (7, 2.5, 200)
    assert report["command"].count("-d") == 1 and "-t 1 -d 7 -ctk q8_0" in " ".join(report["command"])
    assert qwen.stat().st_size < report["moeq"]["peak_bytes"] < 1 << 30


def on_a_terminal(command, **keywords):
    """What it wrote there."""
    reader, writer = pty.openpty()
    subprocess.run(command, stderr=writer, stdout=subprocess.DEVNULL, check=True, **keywords)
    shown = os.read(reader, 1 << 16).decode()
    for end in (reader, writer):
        os.close(end)
    return shown


def test_compare_shows_progress(build_dir, with_bench, qwen):
    shown = on_a_terminal([build_dir / "moeq", "compare", qwen], env=with_bench)
    assert "[1/2] with moeq: depth run 1/3" in shown and "[2/2] without moeq" in shown and shown.endswith("\r\x1b[K")


@pytest.mark.usefixtures("run_model")
def test_compare_names_what_is_wrong(cli, on_path, qwen, tmp_path):
    def error(*arguments, env):
        return cli("compare", *arguments, env=env, status=ERROR).stderr

    assert "no llama-bench on the PATH" in error(qwen, env={"PATH": str(tmp_path)})
    failing = on_path("llama-bench", "#!/bin/sh\nprintf 'no \\033[2Jmemory\\n' >&2; exit 3")
    assert "failed with moeq, with status 3\n  no \\x1b[2Jmemory" in error(qwen, env=failing)
    assert "absent.gguf: No such file" in error("absent.gguf", env=failing)
    assert "comma" in error("a,b.gguf", env=failing)
    (tmp_path / "part.gguf").write_bytes(qwen.read_bytes()[:100_000])
    assert "is cut short" in error(tmp_path / "part.gguf", env=failing)
    assert "took nothing" in error(qwen, env=on_path("llama-bench", "#!/bin/sh\necho []"))


def test_info_says_whether_the_llama_cpp_on_the_path_can_be_served(cli, with_bench, tmp_path, request):
    assert f"{tmp_path}/llama-bench (ggml 1.0.0), which moeq can serve" in cli("info", env=with_bench).stdout
    static = request.getfixturevalue("static_llama")
    found = json.loads(cli("info", "--json", env=with_bench).stdout)["llama_cpp"]
    assert (found["program"], found["can_serve"]) == (str(static), False) and "linked into it" in found["reason"]
    assert json.loads(cli("info", "--json", env={"PATH": "/absent"}).stdout)["llama_cpp"] is None


@pytest.mark.parametrize(
    ("architecture", "shape", "cache_bytes"),
    [
        ("qwen3moe", Shape(kv_heads=2), 2 * 4096 * 2 * 256 * 2),
        ("gpt-oss", Shape(kv_heads=2), (4096 + 128 + 512) * 2 * 256 * 2),
        ("deepseek2", Shape(kv_heads=1), 2 * 4096 * 576 * 2),
        ("qwen35moe", Shape(layers=4, kv_heads=2), 4096 * 2 * 256 * 2 + 3 * (8 * 128 * 128 + 3 * 2048) * 4),
    ],
)
def test_inspect_tells_memory_and_speed_from_the_headers_alone(cli, tmp_path, architecture, shape, cache_bytes):
    path = write_model(tmp_path / "model.gguf", architecture, shape=shape)
    size = path.stat().st_size
    whole = json.loads(cli("inspect", "-m", path, "--context", 4096, "-t", 1, "--json").stdout)
    assert (whole["cache_bytes"], whole["missing_bytes"], whole["fits"]) == (cache_bytes, 0, True)
    assert whole["weight_bytes"] == pytest.approx(size, rel=0.02)
    assert whole["estimate"]["threads"] == 1 and min(whole["estimate"].values()) > 0
    os.truncate(path, 20_000)
    part = json.loads(cli("inspect", "-m", path, "--context", 4096, "--json").stdout)
    assert part["missing_bytes"] == pytest.approx(size - 20_000, abs=32)
    assert (part["cache_bytes"], part["weight_bytes"]) == (cache_bytes, pytest.approx(whole["weight_bytes"], abs=32))
    assert [layer["down"] for layer in part["layers"]] == [layer["down"] for layer in whole["layers"]]
    assert "is cut short" in cli("verify", path, status=ERROR).stderr


def write_headers(path, architecture, keys, tensors):
    """With no data. Tensors are Q8_0, with their sizes from the innermost."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        add = {list: writer.add_array, int: writer.add_uint32}[type(value)]
        add(key if key.startswith("split.") else f"{architecture}.{key}", value)
    for name, sizes in tensors.items():
        count = math.prod(sizes) // 32 * 34
        writer.add_tensor_info(name, sizes[::-1], np.dtype(np.float32), count, gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


def blocks(layers, **tensors):
    named = {f"blk.{layer}.{name}.weight": sizes for layer in layers for name, sizes in tensors.items()}
    return {"token_embd.weight": (256, 32), **named}


KEYS = {"block_count": 4, "embedding_length": 256, "attention.head_count": 4, "attention.key_length": 64}
KEYS |= {"attention.value_length": 64, "attention.sliding_window": 100}


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "cells"),
    [
        (
            "mimo2",
            {"attention.head_count_kv": [1, 2, 2, 1], "attention.sliding_window_pattern": [False, True, True, False]},
            {"attn_qkv": (256, 512)},
            2 * (2 * 8192 + 2 * 2 * 612),
        ),
        ("future", {"attention.sliding_window_pattern": 4}, {"attn_k": (256, 64)}, 2 * (8192 + 3 * 612)),
        ("deepseek4", {"attention.compress_ratios": [0, 4, 128, 0]}, {"attn_kv": (256, 64)}, 4 * 612 + 2048 + 64),
    ],
)
def test_inspect_counts_the_cache_of_layers_that_differ(cli, tmp_path, architecture, keys, tensors, cells):
    path = write_headers(tmp_path / "m.gguf", architecture, KEYS | keys, blocks(range(4), **tensors))
    assert json.loads(cli("inspect", path, "-c", 8192, "--json").stdout)["cache_bytes"] == cells * 64 * 2


def test_inspect_reckons_shards_that_are_not_here_from_those_that_are(cli, tmp_path):
    keys, tensors = KEYS | {"block_count": 12}, {"attn_k": (256, 64), "ffn_up": (256, 4096)}
    whole = write_headers(tmp_path / "whole.gguf", "future", keys, blocks(range(12), **tensors))
    first = blocks(range(5), **tensors) | blocks([5], attn_k=(256, 64))
    split = {"split.no": 0, "split.count": 3, "split.tensors.count": 25}
    part = write_headers(tmp_path / "m-00001-of-00003.gguf.part", "future", keys | split, first)
    wanted, got = (json.loads(cli("inspect", path, "--json").stdout) for path in (whole, part))
    assert got["cache_bytes"] == wanted["cache_bytes"]
    assert got["weight_bytes"] == pytest.approx(wanted["weight_bytes"], abs=64)
    assert "2 of its shards are not here" in cli("inspect", part).stdout


def test_inspect_takes_little_memory_whatever_a_header_claims(cli, tmp_path):
    keys = KEYS | {"expert_count": 16, "expert_used_count": 16, "attention.head_count": 1024}
    tensors = blocks(range(4), attn_k=(32, 65536), ffn_up_exps=(32, 131072, 16), ffn_down=(131072, 131072))
    done = cli("inspect", write_headers(tmp_path / "m.gguf", "future", keys, tensors), before=["time", "--format=%M"])
    assert "tokens/s" in done.stdout and int(done.stderr) < 512 << 10


def test_inspect_tells_of_what_does_not_fit_and_of_what_only_llama_cpp_runs(cli, qwen, tmp_path):
    other = tmp_path / "other.gguf"
    other.write_bytes(qwen.read_bytes().replace(b"qwen3moe", b"future\x1bx"))
    said = cli("inspect", other).stdout
    assert "Only the plug-in for llama.cpp runs it" in said and "tokens/s" in said and "\x1b" not in said
    long = write_model(tmp_path / "long.gguf", shape=Shape(layers=64, hidden=256, experts=2, heads=32, kv_heads=32))
    assert "it does not fit" in cli("inspect", long, "-c", 1 << 24).stdout  # in 16 TiB
    assert "not estimated" in cli("inspect", Model().write(tmp_path / "experts.gguf")).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--format", "Q4_K_M"], "'Q4_K_M' is a mix of formats, not a format. Did you mean 'q4_k'?"),
        (["bench", "--format", "UD-Q2_K_XL"], "Did you mean 'q2_k'?"),
        (["bench", "--format", "iq2_m"], "Did you mean 'iq2_s'?"),
        (["bench", "--format", "mxpf4"], "Did you mean 'mxfp4'?"),
        (["bench", "--format", "q4k"], "Did you mean 'q4_k'?"),
        (["comapre"], "Did you mean 'compare'?"),
        (["llama-server", "-m", "x"], "Did you mean `moeq exec -- llama-server ...`?"),
    ],
)
def test_a_slip_gets_a_suggestion(cli, arguments, message):
    assert message in cli(*arguments, status=ERROR).stderr


def test_a_word_like_no_other_gets_none(cli):
    assert "mean" not in cli("frobnicate", status=ERROR).stderr
