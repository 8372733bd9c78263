"""The plug-in in a real llama.cpp. tests/ggml has the programs, and tests of single layers and of the buffer."""

import collections
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import gguf
import numpy as np
import pytest

import moeq
from llama_models import SMALL, Shape, write_lora, write_model
from models import NOT_IN_GGUF

LAYERS = SMALL.layers
BATCHES = 3  # as run_model has by default
ACTIVE = rf"moeq: active \({moeq.__version__}, {moeq.isas()[0]}\): "


@pytest.mark.parametrize("operation", ["MUL_MAT", "MUL_MAT_ID"])
def test_ggmls_own_tests_pass_on_packed_weights_in_every_format(cli, programs, operation):
    small = r"m=\d\d?,n=\d\d?,k=\d\d?\d?,"  # ggml takes many minutes to quantize the others
    done = cli("exec", programs / "test-backend-ops", "-b", "MOEQ_PACKED", "-o", operation, "-p", small)
    passed = collections.Counter(re.findall(rf"{operation}\(type_a=(\w+),.*OK", done.stdout))
    # ggml has no product with these two as weights.
    formats = set(moeq.formats()) - {*NOT_IN_GGUF, "q8_1", "q8_k"}
    assert {name.lower() for name in passed} == formats
    assert "FAIL" not in done.stdout


@pytest.mark.parametrize(
    ("operation", "chosen", "count"),
    [
        ("FLASH_ATTN_EXT", "kv=113,nb=3,|nh=1,.*kv=113,nb=32,", 216),
        ("GATED_DELTA_NET", r"head_size=(16|32|64),n_seq_tokens=\d\d?,", 38),
        ("SSM_CONV", "", 15),
    ],
)
def test_ggmls_own_tests_of_attention_pass(cli, programs, operation, chosen, count):
    """Those that its unoptimized build here can check in seconds."""
    done = cli("exec", programs / "test-backend-ops", "-b", "MOEQ", "-o", operation, "-p", chosen)
    assert len(re.findall(rf"{operation}\(.*OK", done.stdout)) == count
    assert "FAIL" not in done.stdout


@pytest.mark.parametrize("cache", ["F16", "BF16", "Q8_0"])
@pytest.mark.parametrize("arguments", [(), ("--sequences", "4"), ("--sequences", "4", "--kv-unified")])
def test_attention_is_taken_with_no_flag(run, qwen, cache, arguments):
    arguments += ("--batches", "100,4,8", "--cache-type", str(gguf.GGMLQuantizationType[cache].value))
    ours = run(qwen, *arguments)
    assert ours.attentions() == (LAYERS * BATCHES, 0)
    assert ours.agrees_with(run(qwen, *arguments, start=()))


def test_sequences_that_share_a_prompt_see_only_their_own_tokens_after_it(run, qwen):
    arguments = (qwen, "--sequences", "4", "--kv-unified", "--fork", "--batches", "132,96,8,4")
    ours, plain = run(*arguments), run(*arguments, MOEQ_ATTENTION="0")
    assert ours.attentions() == (4 * LAYERS, 0)
    assert np.median(np.abs(ours.logits - plain.logits)[132:]) < 0.01 * plain.logits.std()


def test_attention_is_taken_in_a_program_that_loads_the_plugin_itself_or_is_left_if_asked(run, build_dir, qwen):
    loaded = run(qwen, "--backend", build_dir / "moeq-ggml/libggml-moeq.so", start=())
    assert loaded.attentions() == (LAYERS * BATCHES, 0)
    assert run(qwen, MOEQ_ATTENTION="0").attentions() == (0, 0)


@pytest.mark.parametrize("arguments", [(), ("--sequences", "2", "--batches", "80,2,4"), ("--watch",)])
@pytest.mark.parametrize(
    ("architecture", "shape", "attentions"),
    [("qwen35moe", Shape(layers=4, kv_heads=2), (1, 3)), ("deepseek2", Shape(kv_heads=1), (2, 0))],
)
def test_linear_and_latent_attention_are_taken(run, tmp_path, architecture, shape, attentions, arguments):
    model = write_model(tmp_path / "model.gguf", architecture, shape=shape)
    ours = run(model, *arguments)
    assert ours.attentions() == tuple(BATCHES * count for count in attentions)
    assert "unpacked" not in ours.log
    assert ours.agrees_with(run(model, *arguments, MOEQ_ATTENTION="0"))
    # With more layers, the two ways of rounding activations differ by more than `agrees_with` allows.
    assert shape.layers > LAYERS or ours.agrees_with(run(model, *arguments, start=()))


def test_a_long_prompt_makes_keys_and_values_from_the_latents(run, tmp_path):
    model = write_model(tmp_path / "model.gguf", "deepseek2", shape=Shape(kv_heads=1))
    arguments = (model, "--context", "512", "--batches", "200,250,4")
    ours = run(*arguments)
    assert f"from the latents in {LAYERS} attentions" in ours.log
    assert ours.agrees_with(run(*arguments, MOEQ_ATTENTION="0"))


@pytest.mark.parametrize(("gpu_layers", "taken"), [("99", 0), ("2", 1), ("0", 2)])
def test_attention_stays_with_a_gpu_that_has_its_cache(run, programs, qwen, gpu_layers, taken):
    arguments = (
        qwen,
        "--cpu-moe",
        "--backend",
        programs / "libmock_gpu.so",
        "--gpu-layers",
        gpu_layers,
        "--batches",
        "1,3,1",
    )
    ours, stock = run(*arguments), run(*arguments, start=())
    assert ours.attentions() == (taken * BATCHES, 0)
    assert ours.on_gpu()[0] <= stock.on_gpu()[0]
    assert ours.agrees_with(stock)


@pytest.mark.parametrize("arguments", [(), ("--no-mmap",), ("--cpu-moe",)])
def test_a_model_takes_one_fused_call_for_each_layer(run, qwen, arguments):
    ours = run(qwen, *arguments)
    assert ours.counts() == (LAYERS * BATCHES, 0, 4 * LAYERS * BATCHES)
    assert ours.agrees_with(run(qwen, start=()))
    assert re.fullmatch(ACTIVE + r"it packed 6 tensors of experts and 8 dense ones, \d+ MiB\nmoeq: ran .*\n", ours.log)


@pytest.mark.parametrize(
    "kind",
    [{"architecture": "gpt-oss", "formats": ["mxfp4"] * 3}, {"formats": ("iq3_xxs", "q5_0", "f16"), "scales": True}],
)
def test_biases_and_expert_scales_are_fused(run, tmp_path, kind):
    model = write_model(tmp_path / "model.gguf", **kind)
    ours = run(model)
    assert ours.counts()[:2] == (LAYERS * BATCHES, 0)
    assert ours.agrees_with(run(model, start=()))


def test_partitions_change_no_logit(run, qwen):
    cut = run(qwen, MOEQ_PARTITIONS="3")
    assert cut.counts()[:2] == (LAYERS * BATCHES, 0)
    assert np.array_equal(cut.logits, run(qwen).logits)


def test_widening_is_announced_and_changes_no_logit(run, tmp_path):
    model = write_model(tmp_path / "m.gguf", formats=("iq2_s", "iq1_m", "q8_0"))
    wide, compact = run(model), run(model, MOEQ_WIDEN="0")
    assert f"MiB, with {2 * LAYERS} widened for speed (MOEQ_WIDEN=0" in wide.log
    assert "widened" not in compact.log
    assert np.array_equal(wide.logits, compact.logits)
    assert wide.agrees_with(run(model, start=()))


def test_a_graph_that_is_watched_runs_unfused(run, qwen):
    ours = run(qwen, "--watch")
    assert ours.counts()[:2] == (0, 3 * LAYERS * BATCHES)
    assert ours.agrees_with(run(qwen, start=()))


def test_an_adapter_applies(run, qwen, tmp_path):
    lora = ("--lora", write_lora(tmp_path / "lora.gguf"))
    ours = run(qwen, *lora)
    assert ours.counts()[:2] == ((LAYERS - 1) * BATCHES, 5 * BATCHES)
    assert ours.agrees_with(run(qwen, *lora, start=()))
    assert not ours.agrees_with(run(qwen, start=()))


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss"])
@pytest.mark.parametrize("batches", ["40", "1", "40,1,3"])
def test_a_gpu_keeps_its_large_batches_and_moves_no_more(run, programs, tmp_path, architecture, batches):
    model = write_model(tmp_path / "model.gguf", architecture)
    arguments = (model, "--cpu-moe", "--backend", programs / "libmock_gpu.so", "--batches", batches)
    ours, stock = run(*arguments), run(*arguments, start=())
    large = batches.count("40")
    assert ours.on_gpu()[1] == stock.on_gpu()[1] == 3 * LAYERS * large
    assert ours.on_gpu()[0] <= stock.on_gpu()[0]
    assert ours.counts()[:2] == (LAYERS * (len(batches.split(",")) - large), 0)
    assert ours.agrees_with(stock)
    assert re.match(ACTIVE + "it packed no experts", ours.log)


def test_settings_choose_what_is_packed(run, programs, qwen):
    stock = run(qwen, start=())
    beside_gpu = run(qwen, "--cpu-moe", "--backend", programs / "libmock_gpu.so", MOEQ_REPACK="1")
    assert (beside_gpu.counts()[0], beside_gpu.on_gpu()[1]) == (LAYERS * BATCHES, 0)
    experts_only = run(qwen, MOEQ_DENSE="0")
    assert experts_only.counts() == (LAYERS * BATCHES, 0, 0)
    assert beside_gpu.agrees_with(stock) and experts_only.agrees_with(stock)
    unpacked = run(qwen, MOEQ_REPACK="0")
    assert "it packed no experts" in unpacked.log
    # Whether llama.cpp repacks them depends on the processor.
    assert (unpacked.counts()[0] == 0) == ("repacked experts itself" in unpacked.log)


@pytest.mark.parametrize(
    ("name", "value", "is_wrong"),
    [
        ("MOEQ_VERBOSE", "true", False),
        ("MOEQ_REPACK", "Yes", False),
        ("MOEQ_DENSE", " on\r", False),
        ("MOEQ_REPACK", "", False),
        ("MOEQ_REPACK", "2", True),
        ("MOEQ_ISA", "z80", True),
        ("MOEQ_PARTITIONS", "two", True),
        ("MOEQ_PARTITIONS", "-1", True),
    ],
)
def test_no_value_of_a_variable_turns_the_plugin_off(run, qwen, name, value, is_wrong):
    ours = run(qwen, **{name: value})
    assert ours.counts() == (LAYERS * BATCHES, 0, 4 * LAYERS * BATCHES)
    assert (f"moeq: {name} is ignored: it must be" in ours.log) == is_wrong


@pytest.mark.parametrize(("flags", "environment"), [(["--no-repack"], {}), ([], {"LLAMA_ARG_REPACK": "false"})])
def test_llama_cpps_no_repack_is_honoured(run, qwen, flags, environment):
    ours = run(qwen, *flags, **environment)
    assert "it packed no experts" in ours.log and ours.counts()[0] == LAYERS * BATCHES
    assert ours.agrees_with(run(qwen, start=()))


def test_beside_a_gpu_that_gets_no_batches_weights_are_packed(run, programs, qwen):
    ours = run(qwen, "--cpu-moe", "--backend", programs / "libmock_gpu.so", "--no-op-offload")
    assert "it packed 6 tensors" in ours.log
    assert (ours.counts()[0], ours.on_gpu()[1]) == (LAYERS * BATCHES, 0)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_weights_go_only_to_the_nodes_of_llama_cpps_cpu_mask(run, qwen):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    two_nodes = {"HWLOC_SYNTHETIC": f"pack:2 [numa] core:1 pu:1(indexes={first},{second})", "HWLOC_THISSYSTEM": "1"}
    assert "2 partitions" in run(qwen, **two_nodes).log
    for flags in (["--cpu-mask", hex(1 << second)], ["--cpu-range", f"{first}-{first}"]):
        confined = run(qwen, *flags, **two_nodes)
        assert "partitions" not in confined.log and confined.counts()[0] == LAYERS * BATCHES


def test_a_plan_counts_packed_weights_as_host_memory_and_a_loader_does_not(run, qwen):
    """`--fit` adds up the types that say that they are the host's, and a loader reads files straight into those."""
    assert "MOEQ_PACKED is host memory: 1 in a plan, 0 when loaded" in run(qwen, "--plan", "--no-mmap").log


def test_exec_reaches_through_a_script_and_takes_a_folder_with_spaces(run, build_dir, qwen, tmp_path):
    folder = shutil.copytree(build_dir / "moeq-ggml", tmp_path / "où est moeq")
    ours = run(qwen, start=(build_dir / "moeq", "exec", "--plugin", folder, "sh", "-c", '"$@"; true', "sh"))
    assert ours.log.startswith("moeq: active")
    assert ours.counts()[0] == LAYERS * BATCHES


@pytest.mark.usefixtures("programs")
def test_exec_passes_everything_on_and_names_what_is_missing(cli, tmp_path):
    echoed = cli("exec", "--", "sh", "-c", 'printf "%s|" "$@"; exit 7', "sh", "--help", "", "[a,b]", "--", status=7)
    assert (echoed.stdout, echoed.stderr) == ("--help||[a,b]|--|", "")
    assert "cannot run 'no-such-program'" in cli("exec", "no-such-program", status=2).stderr
    assert "make ggml-plugin" in cli("exec", "--plugin", tmp_path, "true", status=2).stderr
    assert "program" in cli("exec", status=2).stderr


def request(address, path, body=None):
    connection = http.client.HTTPConnection("localhost")
    with closing(connection):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(address))
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        return json.load(connection.getresponse())


@pytest.fixture
def serve(build_dir, programs, tmp_path):
    """Starts llama-server, and returns a function that posts to it."""
    if not {"MOEQ_TEST_LLAMA_SERVER", "MOEQ_TEST_MODEL"} <= os.environ.keys():
        pytest.skip("set MOEQ_TEST_LLAMA_SERVER to llama-server, and MOEQ_TEST_MODEL to a chat model")
    address, log = tmp_path / "server.sock", tmp_path / "log"
    command = [build_dir / "moeq", "exec", os.environ["MOEQ_TEST_LLAMA_SERVER"], "-m", os.environ["MOEQ_TEST_MODEL"]]
    with log.open("w") as file, ExitStack() as stack:

        def start(*arguments):
            server = stack.enter_context(subprocess.Popen([*command, "--host", address, *arguments], stderr=file))
            stack.callback(server.terminate)
            while not address.exists() or request(address, "/health").get("status") != "ok":
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            return lambda path, **body: request(address, path, {"temperature": 0, **body})

        yield start
    assert re.search(ACTIVE + "it packed [1-9]", log.read_text())


@pytest.mark.parametrize("arguments", [(), ("--load-mode", "none"), ("--cpu-moe",)])
def test_llama_server_answers_parallel_requests(serve, arguments):
    post = serve("-c", "2048", "-np", "4", *arguments)
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo"}

    def ask(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        return post("/v1/chat/completions", messages=messages, max_tokens=16)["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, capitals))
    assert all(capital in answer for capital, answer in zip(capitals.values(), answers, strict=True)), answers


def counting(first, end):
    return "".join(f"{number}, " for number in range(first, end))


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_llama_server_reuses_and_shifts_its_cache(serve, cache, monkeypatch):
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")  # or Granite's graph is too large for llama.cpp, plug-in or not
    post = serve("-c", "256", "-np", "1", "--cache-reuse", "16", "--context-shift", "-ctk", cache, "-ctv", cache)
    post("/completion", prompt=f"Count. That is what we shall do now.\n{counting(10, 50)}50,", n_predict=1)
    answer = post("/completion", prompt=f"Count.\n{counting(10, 50)}50, 51,", n_predict=160)
    assert answer["timings"]["cache_n"] > 100 and answer["truncated"]
    assert answer["content"].startswith(" " + counting(52, 88))
