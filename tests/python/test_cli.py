import json
import os
import pty
import subprocess

import numpy as np
import pytest

import moeq
from models import Model, relative_l2

ERROR = 2


def test_info(cli):
    info = json.loads(cli("info", "--json").stdout)
    assert (info["version"], info["isas"]) == (moeq.__version__, moeq.isas())
    assert [format["name"] for format in info["formats"]] == moeq.formats()
    assert "q4_k" in cli("info").stdout


def test_binding_openmp_threads_leaves_the_default_count(cli):
    plain, bound = (json.loads(cli("info", "--json", env=env).stdout) for env in ({}, {"OMP_PROC_BIND": "true"}))
    assert bound["threads"] == plain["threads"]


def test_omp_num_threads_is_the_default_count(cli):
    def threads(**env):
        return json.loads(cli("info", "--json", env=env).stdout)["threads"]

    assert [threads(OMP_NUM_THREADS=text) for text in ("1", "7", " 5,2")] == [1, 7, 5]
    assert threads(OMP_NUM_THREADS="7", OMP_THREAD_LIMIT="3") == 3
    assert {threads(OMP_NUM_THREADS=text) for text in ("", "0", "-2", "all", "1.5", "64x")} == {threads()}


def test_numbers_are_decimal_and_a_file_may_follow_a_list(cli, model_file):
    report = json.loads(cli("verify", "--json", "--tokens", "010", "--layer", "02,0", model_file).stdout)
    assert (report["tokens"], report["checks"][0]["layer"]) == (10, 2)
    assert "--layer" in cli("verify", model_file, "--layer", "", status=ERROR).stderr


def test_inspect(cli, model, model_file):
    report = json.loads(cli("inspect", model_file, "--json").stdout)
    assert (report["architecture"], report["files"]) == ("qwen3moe", [str(model_file)])
    assert [layer["layer"] for layer in report["layers"]] == [0, 2]
    assert report["layers"][0]["down"] == {"format": "q5_0", "shape": [6, 256, 64]}
    expert_bytes = sum(data.nbytes for name, (data, _) in model.tensors.items() if "_exps" in name)
    assert report["packed_bytes"] == expert_bytes + 2 * 32 * 256 * 4  # each router is padded to a panel
    assert "q4_k  q4_k  q5_0" in cli("inspect", model_file).stdout


def test_a_file_name_stays_text(cli, model, tmp_path):
    path = model.write(tmp_path / os.fsdecode(b"a\x1b[2J\xff.gguf"))
    assert "a\\x1b[2J\\xff.gguf" in cli("inspect", path).stdout
    assert json.loads(cli("inspect", path, "--json").stdout)["files"][0].endswith("a\x1b[2J\ufffd.gguf")


@pytest.fixture
def run(cli, model_file, tmp_path):
    """Runs layer 2 on an array, or on bytes."""

    def run(x, *flags, output=tmp_path / "y.npy", status=0):
        if isinstance(x, bytes):
            (tmp_path / "x.npy").write_bytes(x)
        else:
            np.save(tmp_path / "x.npy", x)
        done = cli(
            "run", model_file, "--layer", 2, "--input", tmp_path / "x.npy", "--output", output, *flags, status=status
        )
        return done.stderr if status else np.load(output)

    return run


def test_run(run, model):
    x = model.tokens(12)
    y = run(x, "--precision", "f32", "--no-repack", "--threads", 3)
    assert y.dtype == np.float32 and relative_l2(y, model.output(2, x)) < 1e-5
    assert run(x.astype(np.float16)).dtype == np.float16


def test_run_takes_arrays_as_people_save_them(run, model):
    x = model.tokens(12)
    y = run(x)
    for same in (x.astype(np.float64), x.astype(">f4"), np.asfortranarray(x)):
        assert np.array_equal(run(same), y)
    assert np.array_equal(run(np.asfortranarray(x.reshape(3, 4, -1))), y.reshape(3, 4, -1))
    assert np.array_equal(run(x[0]), y[0])
    assert run(x[:0]).shape == (0, 256)


def test_a_failed_run_names_the_cause_and_loses_nothing(run, model, model_file, tmp_path):
    x = model.tokens()
    y = run(x)
    saved = (tmp_path / "x.npy").read_bytes()
    assert "x.npy: is cut short" in run(saved[:-1], status=ERROR)
    assert "x.npy: is not a .npy file" in run(b"1.0, 2.0, 3.0, 4.0\n", status=ERROR)
    assert "x.npy: holds '<i8'" in run(x.astype(np.int64), status=ERROR)
    assert "hidden size is 256" in run(x[:, :100], status=ERROR)
    assert "cannot write" in run(x, output=tmp_path / "absent/y.npy", status=ERROR)
    assert "model's own file" in run(x, output=model_file, status=ERROR)
    assert np.array_equal(np.load(tmp_path / "y.npy"), y)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.npy", "y.npy"]


def test_run_keeps_a_read_only_file(run, model, tmp_path):
    (tmp_path / "y.npy").write_text("precious")
    (tmp_path / "y.npy").chmod(0o444)
    (tmp_path / "link").symlink_to("y.npy")
    for name in ("y.npy", "link"):
        assert "read-only" in run(model.tokens(), output=tmp_path / name, status=ERROR)
    assert (tmp_path / "y.npy").read_text() == "precious"


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_run_writes_only_data_to_standard_output(run, build_dir, model, model_file, tmp_path, name, flags):
    run(model.tokens())
    command = [build_dir / "moeq", "run", model_file, "--layer", "2", "--input", "x.npy", "--output", name, *flags]
    done = subprocess.run(command, capture_output=True, check=True, cwd=tmp_path)
    assert done.stdout == (tmp_path / "y.npy").read_bytes() and b"layer" in done.stderr


def test_run_fails_if_a_finite_result_overflows(run, model, tmp_path):
    x = model.tokens() * 3000
    assert np.abs(run(x)).max() > 65504
    (tmp_path / "y.npy").unlink()
    assert "overflows float16" in run(x.astype(np.float16), status=ERROR)
    assert "overflows float32" in run(x * np.float32(1e30), status=ERROR)
    assert "overflows float32" in run(x.astype(float) * 1e40, status=ERROR)
    assert not (tmp_path / "y.npy").exists()
    x[1] = np.nan
    assert np.isnan(run(x)).any(-1).tolist() == [token == 1 for token in range(len(x))]


def test_verify_checks_every_format_path_and_precision(cli):
    report = json.loads(cli("verify", "--json", "--tokens", 8).stdout)
    checked = {(check["format"], check["isa"], check["precision"]) for check in report["checks"]}
    assert len(checked) == len(moeq.formats()) * len(moeq.isas()) * 2
    assert report["passed"] and all(0 < check["error"] < check["tolerance"] for check in report["checks"])


def test_verify_fails_on_a_layer_that_is_not_right(cli, model_file, tmp_path):
    done = cli("verify", model_file)
    assert " 0 failed" in done.stdout and done.stderr == ""
    model = Model()
    model.tensors["blk.2.ffn_up_exps.weight"][0][:, 0, :2] = 0xFF  # a scale of NaN in each expert
    report = json.loads(cli("verify", model.write(tmp_path / "m.gguf"), "--json", status=1).stdout)
    assert {(check["layer"], check["passed"]) for check in report["checks"]} == {(0, True), (2, False)}


def test_progress_shows_on_a_terminal(build_dir, model_file):
    screen, terminal = pty.openpty()
    subprocess.run([build_dir / "moeq", "verify", model_file], stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"[2/2] verifying layer 2" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_bench_figures_agree_with_each_other(cli, model_file):
    report = json.loads(cli("bench", model_file, "--tokens", "1,5", "--seconds", 0, "--json").stdout)
    for tokens, result in zip((1, 5), report["results"], strict=True):
        assert result["gflops"] * result["ms"] * 1e6 == pytest.approx(tokens * 2 * 6 * 256 * 64)
        assert result["tokens_per_second"] == pytest.approx(1e3 * tokens / (2 * result["ms"]))
        assert result["read_share"] == pytest.approx(result["gbps"] / report["ceilings"]["read_gbps"])
        assert 0 < sum(result["stage_ms"].values()) <= result["ms"]


def test_paced_bench_answers_each_line(cli, monkeypatch):
    monkeypatch.setenv("MOEQ_WIDEN", "0")
    lines = cli("bench", "--format", "iq2_xxs", "--paced", "--seconds", 0, input="1\n0\n").stdout.splitlines()
    timing, ceilings = map(json.loads, lines)
    assert timing["gbps"] * timing["ms"] * 1e6 == pytest.approx(8 * 3 * 2048 * 768 * 66 / 256)
    assert ceilings["arithmetic"] == ceilings["int8_gops"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage"),
        (["frobnicate"], "frobnicate"),
        (["inspect", "absent.gguf"], "absent.gguf: No such file"),
        (["bench", "--shape", "256x256x2x3"], "cannot choose 3 of 2 experts"),
        (["bench", "--shape", "256x256x0x1"], "shape '256x256x0x1'"),
        (["bench", "--shape", "huge"], "shape 'huge'"),
        (["bench", "--shape", "gpt-oss-20b", "--format", "q4_k"], "multiple of 256 columns, not 2880"),
        (["bench", "--tokens", "0"], "--tokens"),
        (["verify", "--format", "q9"], "format 'q9'"),
        (["verify", "--device", "cuda:99"], "device 'cuda:99'"),
    ],
)
def test_bad_usage_is_named(cli, arguments, message):
    assert message in cli(*arguments, status=ERROR).stderr


def test_verify_also_compares_with_a_reference_that_rounds_alike(cli):
    checks = json.loads(cli("verify", "--format", "q4_k,bf16", "--json").stdout)["checks"]
    assert max(check["rounded_error"] for check in checks) < 5e-4 < 5e-3 < max(check["error"] for check in checks)
    assert all(check["rounded_error"] == check["error"] for check in checks if check["precision"] == "f32")


def test_verify_compares_every_stage_with_a_dump(cli, tmp_path):
    command = ["verify", "--format", "q4_0", "--isa", "portable", "--precision", "int8"]
    folder = tmp_path / "a dump"
    cli(*command, "--dump", folder, "--threads", 1)
    stages = {path.name.removeprefix("q4_0.portable.int8.").removesuffix(".bin") for path in folder.iterdir()}
    assert stages == {"ids", "weights", "plan.begins", "plan.slots", "intermediate", "output"}
    assert "has the bits of the dump" in cli(*command, "--compare", folder, "--threads", 3).stdout

    spoiled = folder / "q4_0.portable.int8.intermediate.bin"
    data = bytearray(spoiled.read_bytes())
    data[70] ^= 1
    spoiled.write_bytes(data)
    (folder / "q4_0.portable.int8.output.bin").rename(folder / "q4_0.portable.int8.other.bin")
    said = cli(*command, "--compare", folder, status=1).stdout
    assert f"intermediate differs in 1 of {len(data)} bytes, from byte 70 on" in said
    assert "output is not in the dump" in said and "other is only in the dump" in said
    assert "is empty" in cli(*command, "--compare", "", status=2).stderr
    assert "needs a folder" in cli(*command, "--compare", tmp_path / "none", status=2).stderr


def test_bench_takes_turns_with_another_build_or_tile(cli, build_dir, model_file):
    command = ["bench", model_file, "--tokens", "1,40", "--seconds", 0, "--rounds", 2, "--batch-invariant"]
    report = json.loads(cli(*command, "--against", build_dir / "moeq", "--against-tile", 8, "--json").stdout)
    assert [result["tokens"] for result in report["results"]] == [1, 40]
    assert all(result["stages"][stage]["ratio"] > 0 for result in report["results"] for stage in ("gate_up", "all"))
    assert "cannot start 'no such program'" in cli(*command, "--against", "no such program", status=2).stderr
    assert "did not answer" in cli(*command, "--against", "true", status=2).stderr
    assert "a CPU tile has up to 72 tokens" in cli(*command, "--against-tile", 100, status=2).stderr
    assert "TOKENSxROWS" in cli(*command, "--tile", "8x", status=2).stderr


def test_run_keeps_the_outputs_mode_and_follows_links(cli, model, model_file, tmp_path):
    np.save(tmp_path / "x.npy", model.tokens())
    private, link, longest = tmp_path / "private.npy", tmp_path / "link.npy", tmp_path / ("y" * 255)
    private.touch(0o600)
    link.symlink_to("not yet.npy")
    for output in (private, link, longest):
        cli("run", model_file, "--layer", 0, "--input", tmp_path / "x.npy", "--output", output)
    assert private.stat().st_mode & 0o777 == 0o600
    assert link.is_symlink()
    assert (tmp_path / "not yet.npy").read_bytes() == private.read_bytes() == longest.read_bytes()
