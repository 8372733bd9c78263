"""Files at and past the limits are refused by name, in bounded memory. `python -m hostile` also times them."""

import json
import sys

import pytest

from hostile import CASES, refuse
from models import Model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")


@pytest.mark.parametrize("name", CASES)
def test_a_hostile_file_is_refused(name, build_dir, tmp_path):
    write, cause = CASES[name]
    message, _, peak_bytes = refuse(build_dir / "moeq", write(tmp_path))
    for path in tmp_path.iterdir():
        path.unlink()
    assert cause in message
    assert message.isprintable() and len(message) < 10_000
    assert peak_bytes < 200e6


def test_names_from_a_file_stay_text_on_a_terminal_and_in_json(cli, tmp_path):
    model = Model()
    model.tensors['blk.0.ffn_"\x1b[2J\x9b\u202e\n'] = model.tensors["blk.0.ffn_norm.weight"]
    path = model.write(tmp_path / "m.gguf")
    shown = r"""ffn_"\x1b[2J\xc2\x9b\xe2\x80\xae\x0a' is part of the layer"""
    assert shown in cli("inspect", path).stdout
    assert shown in json.loads(cli("inspect", path, "--json").stdout)["layers"][0]["error"]
    assert shown in cli("verify", path, status=2).stderr
