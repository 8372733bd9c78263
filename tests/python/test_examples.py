"""The Python examples, on a small random model. test_install.py runs the C++ one, and the README's others."""

import os
import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

import families


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = families.save("qwen3_moe", families.build("qwen3_moe"), tmp_path_factory.mktemp("model"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(families.VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def python(*arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def continuation(*words):
    tokens = families.build("qwen3_moe").generate(torch.tensor([words]), max_new_tokens=32, do_sample=False)
    return " ".join(f"w{n}" for n in tokens[0])


def test_no_example_is_left_out(source_dir):
    names = {path.stem for path in (source_dir / "examples").iterdir() if path.suffix in (".py", ".cpp")}
    assert names == {"expert_parallel", "generate", "run_layer", "torch_module"}


def test_torch_module(source_dir):
    assert python(source_dir / "examples/torch_module.py") == "torch.Size([4, 256])\n"


def test_generate(source_dir, folder):
    printed = python(source_dir / "examples/generate.py", folder, "w5 w9", "--format", "f32")
    assert printed.split()[:4] == continuation(5, 9).split()[:4]


def test_expert_parallel_under_torchrun(source_dir, folder):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    printed = python(*torchrun, source_dir / "examples/expert_parallel.py", folder, "w5 w9", "w7 w3 w30")
    for rank, (line, words) in enumerate(zip(sorted(printed.splitlines()), ((5, 9), (7, 3, 30)), strict=True)):
        assert line.split()[:8] == f"rank {rank}: {continuation(*words)}".split()[:8]


def test_the_readmes_example_for_transformers(source_dir, folder, capsys):
    (example,) = re.findall(
        r"```python\n(import moeq\.transformers.*?)```", (source_dir / "README.md").read_text(), re.S
    )
    exec(re.sub(r'"ibm-granite/[^"]*"', repr(str(folder)), example), {})
    assert re.match(r"(w\d+ ){5}", capsys.readouterr().out)
