import contextlib
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import moeq
from models import Model, random_tensor, relative_l2

GATE = "blk.0.ffn_gate_exps.weight"


def output(path, x, layer=0, **options):
    return moeq.Checkpoint(path).layer(layer, **options)(x)


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "granitemoe", "olmoe"])
@pytest.mark.parametrize("repack", [True, False])
def test_a_layer_matches_numpy(tmp_path, architecture, repack):
    model = Model(architecture)
    checkpoint = moeq.Checkpoint(model.write(tmp_path / "m.gguf", alignment=64))
    assert (checkpoint.architecture, checkpoint.moe_layers) == (architecture, [0, 2])
    layers = [checkpoint.layer(2, precision=precision, repack=repack) for precision in ("f32", "auto")]
    del checkpoint
    x = model.tokens()
    assert relative_l2(layers[0](x), model.output(2, x)) < 1e-5
    assert relative_l2(layers[1](x, token_ids=np.arange(len(x))), model.output(2, x)) < 2e-2


def test_a_model_with_room_is_widened_unless_the_variable_forbids_it(tmp_path, monkeypatch):
    model = Model(formats=("iq2_s", "iq1_m", "q5_0"))
    path, x = model.write(tmp_path / "m.gguf"), model.tokens()
    wide = moeq.Checkpoint(path).layer(0)
    assert "widened" in wide.explain(1)
    assert "widened" in moeq.Checkpoint(path).experts(0).explain(1)
    assert "widened" not in moeq.Checkpoint(path).layer(0, repack=False).explain(1)
    assert relative_l2(wide(x), model.output(0, x)) < 2e-2
    monkeypatch.setenv("MOEQ_WIDEN", " Off")
    compact = moeq.Checkpoint(path).layer(0)
    assert "widened" not in compact.explain(1)
    assert np.array_equal(compact(x), wide(x))
    monkeypatch.setenv("MOEQ_WIDEN", "maybe")
    with pytest.raises(ValueError, match=r"MOEQ_WIDEN .maybe"):
        moeq.Checkpoint(path).layer(0)


def test_inspect_counts_widened_weights(cli, tmp_path, monkeypatch):
    path = Model(formats=("iq2_s", "q4_k", "q5_0")).write(tmp_path / "m.gguf")
    assert "They are widened" in cli("inspect", path).stdout
    wide = json.loads(cli("inspect", path, "--json").stdout)["packed_bytes"]
    monkeypatch.setenv("MOEQ_WIDEN", "0")
    assert wide - json.loads(cli("inspect", path, "--json").stdout)["packed_bytes"] == 2 * 6 * 64 * (106 - 82)


def test_weights_are_widened_only_if_asked(tmp_path):
    weights = moeq.Checkpoint(Model(formats=("iq2_s", "q4_k", "q5_0")).write(tmp_path / "m.gguf")).tensor(GATE)
    wide = weights.pack(widen=True)
    assert wide.nbytes * 82 == weights.pack().nbytes * 106
    assert np.array_equal(wide.unpack(1), weights.pack().unpack(1))


def test_a_layer_is_its_parts(model, model_file):
    x = model.tokens()
    weights = moeq.Checkpoint(model_file).weights(0)
    layer = moeq.Checkpoint(str(model_file)).layer(0)
    ids, shares = moeq.Router(layer.top_k)(moeq.Linear(weights.router)(x))
    assert (layer.num_experts, layer.intermediate_size, layer.hidden_size) == weights.up.shape == (6, 64, 256)
    assert np.array_equal(weights.gate.data, model.tensors[GATE][0])
    assert np.array_equal(layer.route(x)[0], ids)
    assert np.array_equal(layer(x), moeq.Experts(weights.gate, weights.up, weights.down)(x, ids, shares))


def test_merged_and_per_expert_tensors_give_the_same_bits(tmp_path, model, model_file):
    merged, separate = Model(), Model()
    halves = [merged.tensors.pop(f"blk.0.ffn_{name}_exps.weight")[0] for name in ("gate", "up")]
    merged.tensors["blk.0.ffn_gate_up_exps.weight"] = (np.concatenate(halves, 1), "q4_k")
    for name in ("gate", "up", "down"):
        data, format = separate.tensors.pop(f"blk.0.ffn_{name}_exps.weight")
        separate.tensors.update({f"blk.0.ffn_{name}.{e}.weight": (one, format) for e, one in enumerate(data)})
    x = model.tokens()
    for path in (merged.write(tmp_path / "a.gguf"), separate.write(tmp_path / "b.gguf", split_max_tensors=4)):
        for repack in (True, False):
            assert np.array_equal(output(path, x, repack=repack), output(model_file, x))


@pytest.mark.parametrize("merged", [False, True])
def test_scales_of_experts_apply(tmp_path, merged):
    model, scales = Model(formats=["nvfp4"] * 3), np.linspace(0.5, 2, 6, dtype=np.float32)
    x, unscaled = model.tokens(), model.values
    model.values = lambda layer, name: unscaled(layer, name) * (scales[:, None, None] if "exps" in name else 1)
    want = model.output(0, x)
    for name in ("up", "down") if merged else ("gate", "up", "down"):
        model.tensors |= {f"blk.0.ffn_{name}_exps.{kind}": (scales, "f32") for kind in ("scale", "input_scale")}
    if merged:
        halves = [model.tensors.pop(f"blk.0.ffn_{name}_exps.weight")[0] for name in ("gate", "up")]
        model.tensors["blk.0.ffn_gate_up_exps.weight"] = (np.concatenate(halves, 1), "nvfp4")
    assert relative_l2(output(model.write(tmp_path / "m.gguf"), x, precision="f32"), want) < 1e-5


@pytest.fixture
def shards(tmp_path, model):
    model.write(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.glob("*.gguf"))


def test_any_shard_opens_the_model(shards, model, model_file):
    x = model.tokens()
    assert len(shards) == 7
    for shard in shards:
        assert moeq.Checkpoint(shard).files == shards
        assert np.array_equal(output(shard, x), output(model_file, x))


def test_shards_may_be_links_as_in_a_hugging_face_cache(shards):
    for index, shard in enumerate(shards):
        shard.symlink_to(shard.rename(shard.with_name(f"blob{index}")))
    assert moeq.Checkpoint(shards[3]).files == shards


def test_a_missing_short_or_misnamed_shard_is_named(shards):
    shards[4].write_bytes(shards[4].read_bytes()[:-100])
    with pytest.raises(moeq.FileFormatError, match=f"{shards[4].name}: is cut short"):
        moeq.Checkpoint(shards[0])
    shards[3].write_bytes(shards[2].read_bytes())
    with pytest.raises(moeq.FileFormatError, match=f"{shards[3].name}: is not shard 4 of 7"):
        moeq.Checkpoint(shards[0])
    renamed = shards[2].rename(shards[2].with_name("renamed.gguf"))
    with pytest.raises(FileNotFoundError, match=shards[2].name):
        moeq.Checkpoint(shards[0])
    with pytest.raises(moeq.FileFormatError, match=r"renamed\.gguf.*-00003-of-00007"):
        moeq.Checkpoint(renamed)


def retype(path, tensor, number):
    """Changes the type number of a three-dimensional tensor."""
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(tensor.encode()) + len(tensor) + 4 + 3 * 8, number)
    path.write_bytes(data)


@pytest.mark.parametrize(("tensor", "number"), [(GATE, 13), (GATE, 16), ("blk.2.ffn_down_exps.weight", 2)])
def test_sizes_that_disagree_with_offsets_name_the_tensor(tmp_path, model, tensor, number):
    path = model.write(tmp_path / "m.gguf")
    retype(path, tensor, number)
    with pytest.raises(moeq.FileFormatError, match=f"{tensor}.*another layout"):
        moeq.Checkpoint(path)


@pytest.mark.parametrize(("number", "message"), [(36, "type 36.*ik_llama.cpp"), (212, "type 212.*ik_llama.cpp")])
def test_a_format_that_cannot_run_spoils_only_its_layer(tmp_path, model, number, message):
    path = model.write(tmp_path / "m.gguf")
    retype(path, GATE, number)
    with pytest.raises(moeq.UnsupportedError, match=f"{GATE}.*{message}"):
        output(path, model.tokens())
    assert relative_l2(output(path, model.tokens(), 2), model.output(2, model.tokens())) < 2e-2


def extra(name):
    return lambda model: model.add(np.random.default_rng(1), name, "f32", (6, 256))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda model: setattr(model, "architecture", "new\x1b[2Jmoe"),
            r"architecture 'new\\x1b\[2Jmoe' is not one of",
        ),
        (lambda model: model.keys.pop("expert_count"), "dense model"),
        (lambda model: model.keys.pop("expert_used_count"), "has no qwen3moe.expert_used_count"),
        (lambda model: model.keys.update(expert_used_count=7), "expert_used_count is 7"),
        (lambda model: model.keys.update(expert_count="six"), "expert_count' must be an integer"),
        (lambda model: model.keys.update(embedding_length=512), "ffn_down_exps.weight' has shape"),
        (lambda model: model.keys.update(expert_group_count=2), "has no qwen3moe.expert_group_used_count"),
        (lambda model: model.keys.update(expert_gating_func=9), "expert_gating_func 9 is unknown"),
        (lambda model: model.keys.update(block_count=1), "is past block_count"),
        (lambda model: model.tensors.pop(GATE), f"has no tensor '{GATE}'"),
        (extra("blk.0.ffn_up_shexp.weight"), "ffn_up_shexp.weight' is part of the layer"),
        (extra("blk.0.ffn_up_exps.bias"), "ffn_up_exps.bias' has shape"),
        (extra("blk.0.ffn_latent_up.weight"), "ffn_latent_up.weight' is part of the layer"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, change, message):
    model = Model()
    change(model)
    with pytest.raises(ValueError, match=f"m.gguf: .*{message}"):
        output(model.write(tmp_path / "m.gguf"), model.tokens())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!doctype html>", "is a web page"),
        (b"PK\3\4", "is not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 1, 1), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**62, 1), "tensors, and the limit"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**64 - 1), "cut short"),
        (b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 100, "nests arrays"),
        (b"GGUF" + struct.pack("<IQQQI2Q", 3, 1, 0, 0, 2, 2**32, 2**32), "impossibly large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(moeq.FileFormatError, match=f"bad.gguf: .*{message}"):
        moeq.Checkpoint(tmp_path / "bad.gguf")


def test_a_bad_path_or_layer_is_named(tmp_path, model_file):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        moeq.Checkpoint(tmp_path / "absent.gguf")
    with pytest.raises(ValueError, match="is a folder"):
        moeq.Checkpoint(tmp_path)
    with pytest.raises(ValueError, match="not a regular file"):
        moeq.Checkpoint(tmp_path / "pipe")
    with pytest.raises(ValueError, match="layer 1 is not among"):
        moeq.Checkpoint(model_file).layer(1)


def test_damage_to_any_header_byte_is_an_error_or_harmless(tmp_path, model, model_file):
    whole = model_file.read_bytes()
    header = whole.index(model.tensors["token_embd.weight"][0].tobytes())
    x = model.tokens(2)
    want = output(model_file, x)
    path = tmp_path / "damaged.gguf"
    for at in range(header):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :])
        with contextlib.suppress(ValueError):
            assert np.array_equal(output(path, x), want), at
        path.write_bytes(whole[:at])
        with pytest.raises(moeq.FileFormatError):
            moeq.Checkpoint(path)


MEASURE_MEMORY = """
import re, sys, moeq
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
start = peak()
model = moeq.Checkpoint(sys.argv[1])
opened = peak()
layer = model.layer(0, threads=2)
print(opened - start, peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_opening_reads_only_headers_and_loading_keeps_one_copy(tmp_path):
    model = Model(layers=(0,))
    model.keys.update(embedding_length=2048, expert_count=152)
    rng = np.random.default_rng(1)
    model.add(rng, "blk.0.ffn_gate_inp.weight", "f32", (152, 2048))
    bank = np.tile(random_tensor(rng, "q4_k", (1, 1024, 2048)), (152, 1, 1))
    for name, rows in (("gate", 1024), ("up", 1024), ("down", 2048)):
        model.tensors[f"blk.0.ffn_{name}_exps.weight"] = (bank.reshape(152, rows, -1), "q4_k")
    path = model.write(tmp_path / "large.gguf")
    opening, peak = map(int, subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, path]).split())
    path.unlink()
    assert 3 * bank.nbytes > 512 << 20
    assert opening < 8 << 20
    assert peak < 1.2 * 3 * bank.nbytes


@pytest.mark.skipif("MOEQ_TEST_MODEL" not in os.environ, reason="set MOEQ_TEST_MODEL to a trained model's GGUF file")
def test_a_trained_model_verifies(cli):
    assert " 0 failed" in cli("verify", os.environ["MOEQ_TEST_MODEL"]).stdout
