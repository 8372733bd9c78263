import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from llama_models import TOKENS, Run, write_model
from models import Model


@pytest.fixture(scope="session")
def source_dir():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def build_dir(source_dir):
    return Path(os.environ.get("MOEQ_BUILD_DIR", source_dir / "build/dev"))


@pytest.fixture(scope="session")
def llama_cpp_source(source_dir):
    source = Path(os.environ.get("MOEQ_TEST_LLAMA_CPP", source_dir / "build/llama-cpp-python/vendor/llama.cpp"))
    if not source.exists():
        pytest.skip("needs the source that `make test` downloads, or MOEQ_TEST_LLAMA_CPP")
    return source


@pytest.fixture(scope="session")
def cli(build_dir):
    """Runs the command, and checks its exit status."""

    def run(*arguments, status=0, before=(), **keywords):
        command = [*before, build_dir / "moeq", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **keywords)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def model():
    return Model()


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    return model.write(tmp_path_factory.mktemp("modèle with spaces") / "model.gguf")


@pytest.fixture(scope="module")
def programs(build_dir):
    if not (build_dir / "tests/ggml").exists():
        pytest.skip("needs a build with MOEQ_TEST_PLUGIN")
    return build_dir / "tests/ggml"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama") / "qwen.gguf")


@pytest.fixture
def run(build_dir, programs, tmp_path):
    def run(model, *arguments, start=(build_dir / "moeq", "exec", "--"), **environment):
        command = [*start, programs / "run_model", model, tmp_path / "logits", *arguments]
        environment = {**os.environ, "MOEQ_VERBOSE": "1", **environment}
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, env=environment)
        assert done.returncode == 0, done.stderr
        log = re.sub(r"(?m)^register_.*\n", "", done.stderr)  # ggml's, in a build with assertions
        return Run(np.fromfile(tmp_path / "logits", np.float32).reshape(-1, len(TOKENS)), log)

    return run
