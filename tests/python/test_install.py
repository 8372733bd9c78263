"""Installed outside the checkout, as a user would."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from models import relative_l2


def call(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    call("cmake", "--install", build_dir, "--prefix", prefix)
    return prefix


def assert_first_layer_of_ones(lines, model):
    assert relative_l2([float(line) for line in lines], model.output(0, np.ones((1, model.hidden)))[0]) < 2e-2


def test_a_cmake_project_finds_the_package(prefix, source_dir, tmp_path, model, model_file):
    call("cmake", "-G", "Ninja", "-S", source_dir / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", tmp_path)
    assert_first_layer_of_ones(call(tmp_path / "run_layer", model_file).splitlines(), model)
    failed = subprocess.run([tmp_path / "run_layer", "absent.gguf"], capture_output=True, text=True, check=False)
    assert failed.returncode == 1 and "absent.gguf" in failed.stderr  # moeq::Error is caught across the library's edge
    assert "q4_k" in call(prefix / "bin/moeq", "info")


def test_a_c_program_builds_with_pkg_config(prefix, source_dir, tmp_path, model, model_file):
    package = next(prefix.rglob("moeq.pc"))
    flags = shlex.split(call("pkg-config", "--cflags", "--libs", package))
    source, program = source_dir / "tests/c/c_api_test.c", tmp_path / "program"
    call("cc", "-std=c99", "-pedantic", "-Werror", source, *flags, f"-Wl,-rpath,{package.parents[1]}", "-o", program)
    first, *values = call(program, model_file).splitlines()
    assert first == "qwen3moe 2"
    assert_first_layer_of_ones(values, model)


def test_the_readme_example_runs_from_a_wheel_built_from_git(source_dir, tmp_path, model):
    """This builds the last commit, not the working tree."""
    if not (source_dir / ".git").exists():
        pytest.skip("the source is not a git checkout")
    clean = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    python = tmp_path / "venv/bin/python"
    call(sys.executable, "-m", "venv", tmp_path / "venv", **clean)
    # So that ccache sees the compiler's name and the relative paths of build/dev.
    clean["env"].setdefault("CXX", "c++")
    clean["env"] |= {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path), "SKBUILD_BUILD_DIR": "build/wheel"}
    call(python, "-m", "pip", "wheel", "--no-deps", f"git+{source_dir.as_uri()}", **clean)
    call(python, "-m", "pip", "install", *tmp_path.glob("moeq-*.whl"), **clean)

    model.write(tmp_path / "model.gguf")
    examples = re.findall(
        r"```python\n(?!import moeq\.transformers)(.*?)```", (source_dir / "README.md").read_text(), re.S
    )
    assert [call(python, "-c", example, **clean) for example in examples] == ["(4, 256)\n", "(4, 256)\n"]
    assert " 0 failed" in call(tmp_path / "venv/bin/moeq", "verify", "model.gguf", **clean)
    installed = {path.name for path in tmp_path.glob("venv/lib/*/site-packages/moeq/**/*")}
    assert installed >= {"py.typed", "_core.pyi", "_pretrained.py", "kt_kernel.py"}
