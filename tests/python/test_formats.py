"""Decoding, against the `gguf` package and `ml_dtypes`."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

import ggml
import moeq
from models import GGUF_FORMATS, NOT_IN_GGUF, decode, experts_output, random_tensor, relative_l2


def block_cols(format):
    return GGUF_FORMATS[format][0]


def any_bytes(format, shape):
    cols, size = GGUF_FORMATS[format]
    return np.random.default_rng(1).integers(0, 256, (*shape[:-1], shape[-1] // cols * size), np.uint8)


def test_every_format_has_an_oracle():
    assert sorted(moeq.formats()) == sorted([*GGUF_FORMATS, *NOT_IN_GGUF])


def assert_same_bits(got, want):
    assert np.array_equal(np.isnan(got), np.isnan(want))
    assert np.array_equal(got.view(np.uint32)[~np.isnan(got)], want.view(np.uint32)[~np.isnan(want)])


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_any_bytes_decode_as_in_gguf(format):
    shape = (3, 200, 1024)
    data = any_bytes(format, shape)
    with np.errstate(all="ignore"):
        assert_same_bits(moeq.Weights(data, format, shape).dequantize(), decode(data, format))


@ggml.needed
@pytest.mark.parametrize("format", sorted(GGUF_FORMATS.keys() - {"f32", "f16", "bf16", "q8_1"}))
def test_any_bytes_decode_as_in_ggml(format):
    shape = (600, 1024)
    data = any_bytes(format, shape)
    assert_same_bits(moeq.Weights(data, format, shape).dequantize(), ggml.decode(data, format, shape))


def test_nvfp4_takes_a_scale_for_each_expert():
    data, scales = random_tensor(np.random.default_rng(1), "nvfp4", (2, 8, 64)), np.float32([0.3, 7])
    weights = moeq.Weights(data, "nvfp4", (2, 8, 64), scales=scales)
    assert np.array_equal(weights.dequantize(), decode(data, "nvfp4") * scales[:, None, None])
    assert np.array_equal(weights.scales, scales)


@pytest.mark.parametrize("block", [None, (32, 64), (7, 96)])
def test_fp8_decodes_as_in_ml_dtypes(block):
    rng = np.random.default_rng(1)
    rows, cols = block or (128, 128)
    codes = rng.integers(0, 256, (2, 200, 300), np.uint8).view(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.5, 2, (2, -(-200 // rows), -(-300 // cols))).astype(np.float32)
    weights = moeq.Weights(codes, "fp8_block", codes.shape, scales=scales, block=block)
    want = codes.astype(np.float32) * scales.repeat(rows, 1).repeat(cols, 2)[:, :200, :300]
    assert_same_bits(weights.dequantize(), want)
    assert np.array_equal(weights.scales, scales)


@pytest.mark.parametrize("isa", moeq.isas())
def test_kernels_decode_every_mxfp4_exponent(isa):
    data = np.random.default_rng(1).integers(0, 256, (252, 17), np.uint8)
    data[:, 0] = np.arange(252)  # 0 and 1 are subnormal; from 252 on, the largest weights near the end of f32
    got = moeq.Linear(moeq.Weights(data, "mxfp4", (252, 32)), precision="f32", isa=isa)(np.eye(32, dtype=np.float32))
    assert np.array_equal(got.T, decode(data, "mxfp4"))


def test_codebooks_are_what_their_script_prints(source_dir):
    printed = subprocess.check_output([sys.executable, source_dir / "scripts/generate_codebooks.py"], text=True)
    assert printed == (source_dir / "src/formats/codebooks.hpp").read_text()


def test_the_docs_have_the_matrix_that_its_script_prints(source_dir, build_dir):
    script = [sys.executable, source_dir / "scripts/format_matrix.py", build_dir / "moeq"]
    docs = (source_dir / "docs/formats.md").read_text()
    built = " | ".join("yes" if moeq.supports("f32", device) else "no" for device in ("cuda", "metal"))
    docs = docs.replace("| yes | yes |\n", f"| {built} |\n")
    assert f"\n\n{subprocess.check_output(script, text=True)}\n" in docs


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_layer_matches_numpy(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 1000)))
    gate_up, down = (data.draw(st.sampled_from(sorted(GGUF_FORMATS))) for _ in range(2))
    hidden, inner = (
        block_cols(format) * data.draw(st.integers(1, 2) if block_cols(format) == 256 else st.integers(3, 40))
        for format in (gate_up, down)
    )
    experts, tokens, slots = (data.draw(st.integers(1, most)) for most in (4, 30, 4))
    banks = [(gate_up, (experts, inner, hidden))] * 2 + [(down, (experts, hidden, inner))]
    tensors = [(random_tensor(rng, format, shape), format, shape) for format, shape in banks]
    x = rng.normal(size=(tokens, hidden)).astype(np.float32)
    ids = rng.integers(-1, experts, (tokens, slots))
    ids[0, 0] = 0
    weights = rng.uniform(0.1, 1, ids.shape).astype(np.float32)
    options = {
        "isa": data.draw(st.sampled_from(moeq.isas())),
        "precision": data.draw(st.sampled_from(["int8", "f32"])),
        "threads": data.draw(st.integers(1, 5)),
        "partitions": data.draw(st.integers(1, 4)),
        "repack": data.draw(st.booleans()),
    }
    got = moeq.Experts(*(moeq.Weights(*tensor) for tensor in tensors), **options)(x, ids, weights)
    want = experts_output(*(decode(*tensor[:2]) for tensor in tensors), x, ids, weights)
    # The error of a few values scatters too widely for the bound on int8, which is a promise about many.
    limit = 1e-5 if options["precision"] == "f32" else 2e-2 if min(hidden, inner) >= 64 else 6e-2
    assert relative_l2(got, want) < limit


def test_block_sizes_and_type_numbers_are_those_of_gguf(cli):
    ours = {format["name"]: format for format in json.loads(cli("info", "--json").stdout)["formats"]}
    for name, sizes in GGUF_FORMATS.items():
        assert (ours[name]["block_cols"], ours[name]["block_bytes"]) == sizes
        if name.upper() in Type.__members__:
            assert ours[name]["gguf_type"] == Type[name.upper()]
