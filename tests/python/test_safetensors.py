"""Quantized folders, against the libraries that define them; and folders as people have them."""

import contextlib
import json
import struct
import types

import numpy as np
import pytest
import torch
from compressed_tensors import compressors
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.modelopt_nvfp4 import ModelOptNvfp4Converter
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import moeq
from models import experts_output, relative_l2
from quantized import compress, gptqmodel_decodes, scheme_of, transformers_decodes

HIDDEN, INNER, EXPERTS = 384, 256, 3
BLOCK = "model.layers.0.mlp."
CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 1,
    "hidden_size": HIDDEN,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
X = np.random.default_rng(1).normal(size=(20, HIDDEN)).astype(np.float32)
FP8 = torch.float8_e4m3fn


def write(folder, tensors, **config):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**CONFIG, **config}, indent=2))
    return folder


def plain(rows, cols):
    weight = torch.randn(rows, cols) * 0.05
    return {"weight": weight}, weight


def make_layer(make_matrix=plain, inner=INNER):
    """`make_matrix(rows, cols)` gives a module's tensors, and what their library decodes them to."""
    torch.manual_seed(1)
    tensors, decoded = {BLOCK + "gate.weight": torch.randn(EXPERTS, HIDDEN)}, {}
    for name, shape in (("gate", (inner, HIDDEN)), ("up", (inner, HIDDEN)), ("down", (HIDDEN, inner))):
        made = [make_matrix(*shape) for _ in range(EXPERTS)]
        decoded[name] = np.stack([values.float().numpy() for _, values in made])
        tensors |= {
            f"{BLOCK}experts.{e}.{name}_proj.{k}": v for e, (parts, _) in enumerate(made) for k, v in parts.items()
        }
    return tensors, decoded


def assert_decodes(folder, decoded, format, rtol=0):
    checkpoint = moeq.Checkpoint(folder)
    ours = {name: getattr(checkpoint.weights(0), name) for name in decoded}
    for name, weights in ours.items():
        assert weights.format == format
        np.testing.assert_allclose(weights.dequantize(), decoded[name], rtol=rtol)
        assert np.array_equal(weights.pack().unpack(1), weights.data[1])
    ids, shares = checkpoint.layer(0).route(X)
    want = experts_output(*(weights.dequantize() for weights in ours.values()), X, ids, shares)
    for repack in (True, False):
        for precision, limit in (("f32", 1e-5), ("auto", 2e-2)):
            assert (
                relative_l2(moeq.Experts(*ours.values(), precision=precision, repack=repack)(X, ids, shares), want)
                < limit
            )
    assert np.array_equal(*(checkpoint.layer(0, repack=repack, batch_invariant=True)(X) for repack in (True, False)))


def random_fp8(*shape):
    return (torch.randn(shape) * 100 * torch.rand(shape) ** 8).clamp(-448, 448).to(FP8)  # many are subnormal


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def random_scales(dtype, *shape):
    if dtype == torch.uint8:
        return torch.randint(116, 122, shape, dtype=dtype)
    return (torch.rand(shape) * 0.01 + 0.002).to(dtype)


@pytest.mark.parametrize(
    ("block", "dtype", "key", "format"),
    [
        ((128, 128), torch.float32, "weight_scale_inv", "fp8_block"),
        ((64, 32), torch.bfloat16, "weight_scale_inv", "fp8_block"),
        ((128, 128), torch.float32, "weight_scale", "fp8_block"),
        ((128, 128), torch.float8_e8m0fnu, "scale", "fp8_block"),
        ((1, 32), torch.uint8, "weight_scale_inv", "mxfp8"),
    ],
)
def test_fp8_blocks_as_in_transformers(tmp_path, block, dtype, key, format):
    def make(rows, cols):
        codes, scales = random_fp8(rows, cols), random_scales(dtype, rows // block[0], cols // block[1])
        return {"weight": codes, key: scales}, transformers_decodes(codes, scales)

    tensors, decoded = make_layer(make)
    write(tmp_path, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_decodes(tmp_path, decoded, format)


def test_fp8_edge_blocks_are_just_shorter(tmp_path):
    def make(rows, cols):
        codes, scales = random_fp8(rows, cols), random_scales(torch.float32, -(-rows // 128), -(-cols // 128))
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread

    tensors, decoded = make_layer(make, inner=200)
    write(tmp_path, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_decodes(tmp_path, decoded, "fp8_block")


def test_deepseek_v4s_fp4_as_in_transformers(tmp_path):
    def make(rows, cols):
        codes, scales = (
            random_bytes(rows, cols // 2).view(torch.int8),
            random_scales(torch.float8_e8m0fnu, rows, cols // 32),
        )
        return {"weight": codes, "scale": scales}, transformers_decodes(codes, scales)

    tensors, decoded = make_layer(make)
    assert_decodes(write(tmp_path, tensors, quantization_config={"quant_method": "fp8"}), decoded, "mxfp4_hf")


def test_gpt_oss_mxfp4_as_in_transformers(tmp_path):
    torch.manual_seed(1)
    tensors = {BLOCK + "router.weight": torch.randn(EXPERTS, HIDDEN), BLOCK + "router.bias": torch.randn(EXPERTS)}
    decoded = {}
    for name, rows, cols in (("gate_up", 2 * INNER, HIDDEN), ("down", HIDDEN, INNER)):
        blocks, scales = (
            random_bytes(EXPERTS, rows, cols // 32, 16),
            random_scales(torch.uint8, EXPERTS, rows, cols // 32),
        )
        parts = {"blocks": blocks, "scales": scales, "bias": torch.randn(EXPERTS, rows).bfloat16()}
        tensors |= {f"{BLOCK}experts.{name}_proj_{key}": part for key, part in parts.items()}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).numpy().swapaxes(1, 2)
    write(tmp_path, tensors, model_type="gpt_oss", quantization_config={"quant_method": "mxfp4"})
    both = decoded["gate_up"]
    assert_decodes(tmp_path, {"gate": both[:, 0::2], "up": both[:, 1::2], "down": decoded["down"]}, "mxfp4_hf")


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_either_way_round(tmp_path, transposed):
    torch.manual_seed(1)
    tensors, decoded = {BLOCK + "gate.weight": torch.randn(EXPERTS, HIDDEN)}, {}
    for name, rows, cols in (("gate_up", 2 * INNER, HIDDEN), ("down", HIDDEN, INNER)):
        codes, scales = random_fp8(EXPERTS, rows, cols), random_scales(torch.float32, EXPERTS, rows // 128, cols // 128)
        decoded[name] = transformers_decodes(codes, scales).numpy()
        for key, part in (("", codes), ("_scale_inv", scales)):
            tensors[f"{BLOCK}experts.{name}_proj{key}"] = part.mT if transposed else part
    gate, up = np.split(decoded["gate_up"], 2, 1)
    write(tmp_path, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_decodes(tmp_path, {"gate": gate, "up": up, "down": decoded["down"]}, "fp8_block")


BF16_ROUNDING = 2**-7  # it decodes FP4 to bf16, by way of a scale in bf16


@pytest.mark.parametrize(
    ("scheme", "format", "rtol"),
    [
        (scheme_of("W4A16"), "int4", 0),
        (scheme_of("W4A16", group_size=32), "int4", 0),
        (scheme_of("W4A16", group_size=16), "int4", 0),
        (scheme_of("W4A16_ASYM"), "int4", 0),
        (scheme_of("W4A16", group_size=None, strategy="channel"), "int4", 0),
        (scheme_of("FP8"), "f8_e4m3", 0),
        (scheme_of("FP8_DYNAMIC"), "fp8_channel", 0),
        (scheme_of("FP8_BLOCK", block_structure=[64, 64]), "fp8_block", 0),
        (scheme_of("MXFP8"), "mxfp8", 0),
        (scheme_of("MXFP4A16"), "mxfp4_hf", 0),
        (scheme_of("NVFP4A16"), "nvfp4_hf", BF16_ROUNDING),
    ],
)
def test_compressed_tensors(tmp_path, scheme, format, rtol):
    tensors, decoded = make_layer(lambda rows, cols: compress(scheme, rows, cols))
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme.model_dump(mode="json")}}
    assert_decodes(write(tmp_path, tensors, quantization_config=config), decoded, format, rtol)


def converted(converter, parts):
    """A module's tensors, as compressed-tensors translates them to its own format."""
    done = converter.process({f"module.{key}": value for key, value in parts.items()})
    return {key.removeprefix("module."): value for key, value in done.items()}


def test_modelopt_nvfp4_as_compressed_tensors_reads_it(tmp_path):
    def make(rows, cols):
        parts = {
            "weight": random_bytes(rows, cols // 2),
            "weight_scale": (torch.rand(rows, cols // 16) * 448).to(FP8),
            "weight_scale_2": torch.rand(()) * 1e-4,
            "input_scale": torch.rand(()),
        }
        own = converted(ModelOptNvfp4Converter(targets=["module"]), parts)
        return parts, compressors.NVFP4PackedCompressor.decompress(own, scheme_of("NVFP4A16"))["weight"]

    tensors, decoded = make_layer(make)
    assert_decodes(write(tmp_path, tensors), decoded, "nvfp4_hf", BF16_ROUNDING)


def random_words(rows, cols):
    return random_bytes(rows, 4 * cols).view(torch.int32)


def test_awq_as_compressed_tensors_reads_it(tmp_path):
    def make(rows, cols):
        scales = random_scales(torch.float16, cols // 128, rows)
        parts = {
            "qweight": random_words(cols, rows // 8),
            "qzeros": random_words(cols // 128, rows // 8),
            "scales": scales,
        }
        own = converted(AutoAWQConverter(targets=["module"]), parts)
        own["weight_scale"] = own["weight_scale"].float()
        return parts, compressors.PackedQuantizationCompressor.decompress(own, scheme_of("W4A16_ASYM"))["weight"]

    tensors, decoded = make_layer(make)
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
    assert_decodes(write(tmp_path, tensors, quantization_config=config), decoded, "int4")


@pytest.mark.parametrize(
    ("version", "least_zero", "reordered"), [(1, 8, False), (1, 1, True), (1, 0, False), (2, 0, True)]
)
def test_gptq_by_its_formula_and_as_gptqmodel_reads_it(tmp_path, version, least_zero, reordered):
    symmetric = least_zero == 8

    def make(rows, cols):
        qweight, scales = random_words(cols // 8, rows), random_scales(torch.float16, cols // 64, rows)
        zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(least_zero, 16, scales.shape)
        groups = (torch.randperm(cols) if reordered else torch.arange(cols)) // 64
        codes = unpack_from_int32(qweight, 4, torch.Size([cols, rows]), packed_dim=0) + 8
        stored = pack_to_int32((zeros - 8).to(torch.int8), 4) - 0x11111111 * (version == 1)
        parts = {
            "qweight": qweight,
            "qzeros": stored,
            "scales": scales,
            "g_idx": groups.int(),
            "bias": torch.zeros(rows),
        }
        return parts, ((codes - zeros[groups]) * scales[groups].float()).T

    tensors, decoded = make_layer(make)
    config = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": 64,
        "checkpoint_format": ["gptq", "gptq_v2"][version - 1],
    }
    assert_decodes(write(tmp_path, tensors, quantization_config=config), decoded, "int4")
    up = moeq.Checkpoint(tmp_path).weights(0).up
    # In version 1 a zero point of 0 borrows from its neighbour. GPTQModel's writer and its loader of models agree on
    # that, and its reader of files does not.
    if (version, least_zero) != (1, 0):
        theirs = gptqmodel_decodes(tmp_path / "model.safetensors", config)
        assert np.array_equal(up.dequantize()[1], theirs[UP + "weight"])
    assert (up.zero_points is None, up.group_index is None) == (symmetric, not reordered)
    with pytest.raises(moeq.UnsupportedError, match="has 8 bits"):
        moeq.Checkpoint(write(tmp_path, tensors, quantization_config={**config, "bits": 8})).layer(0)


@pytest.mark.parametrize("bits", [2, 8])
@pytest.mark.parametrize("packing", ["gptq", "gptq_v2"])
def test_a_gptq_matrix_of_another_width_as_gptqmodel_reads_it(tmp_path, bits, packing):
    rows, cols = 64, 256
    parts = {
        "qweight": random_words(cols * bits // 32, rows),
        "qzeros": random_words(cols // 32, rows * bits // 32) & 0x55555555,
        "scales": random_scales(torch.float16, cols // 32, rows),
        "g_idx": torch.randperm(cols).int() // 32,
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False, "checkpoint_format": packing}
    tensors = make_layer(inner=8)[0] | {f"lm_head.{key}": part for key, part in parts.items()}
    ours = moeq.Checkpoint(write(tmp_path, tensors, quantization_config=config)).tensor("lm_head.weight")
    assert np.array_equal(
        ours.dequantize(), gptqmodel_decodes(tmp_path / "model.safetensors", config)["lm_head.weight"]
    )


@pytest.fixture
def simple(tmp_path):
    tensors, _ = make_layer(inner=8)
    folder = write(tmp_path, tensors)
    return types.SimpleNamespace(tensors=tensors, folder=folder, y=moeq.Checkpoint(folder).layer(0)(X))


def test_a_config_as_people_save_it(simple):
    nested = {"model_type": "vision", "text_config": {**CONFIG, "model_type": "qwen3_moe_text", "hidden_act": None}}
    for config in (CONFIG, nested):
        text = "\ufeff" + json.dumps({**config, "quantization_config": None, "note": "é"}, indent=2, ensure_ascii=False)
        (simple.folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode())
        for path in (simple.folder, simple.folder / "config.json", simple.folder / "model.safetensors"):
            assert np.array_equal(moeq.Checkpoint(path).layer(0)(X), simple.y)


def test_a_config_with_the_infinities_that_python_writes(simple):
    unused = {"note": 'a " NaN \\', "time_step_limit": [0.0, np.inf], "others": [-np.inf, np.nan]}
    (simple.folder / "config.json").write_text(json.dumps(unused | CONFIG))
    assert np.array_equal(moeq.Checkpoint(simple.folder).layer(0)(X), simple.y)
    (simple.folder / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": np.inf}))
    with pytest.raises(moeq.FileFormatError, match="hidden_size must be an integer"):
        moeq.Checkpoint(simple.folder)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", ""])
def test_other_prefixes_and_a_prediction_layer(simple, prefix):
    renamed = {name.replace("model.", prefix): tensor for name, tensor in simple.tensors.items()}
    write(
        simple.folder,
        renamed | {name.replace("layers.0", "layers.1"): tensor.clone() for name, tensor in renamed.items()},
    )
    checkpoint = moeq.Checkpoint(simple.folder)
    assert checkpoint.moe_layers == [0] and np.array_equal(checkpoint.layer(0)(X), simple.y)


def test_shards_may_be_links_and_a_bad_one_is_named(simple):
    folder, index = simple.folder, simple.folder / "model.safetensors.index.json"
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part {number % 2}.safetensors" for number, name in enumerate(simple.tensors)}
    for number in range(2):
        save_file(dict(list(simple.tensors.items())[number::2]), folder / f"blob{number}")
        (folder / f"part {number}.safetensors").symlink_to(folder / f"blob{number}")
    index.write_text(json.dumps({"weight_map": shard_of}))
    assert np.array_equal(moeq.Checkpoint(folder).layer(0)(X), simple.y)

    whole = (folder / "blob1").read_bytes()
    for content, message in [
        (whole[:-1], "is cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS"),
    ]:
        (folder / "blob1").write_bytes(content)
        with pytest.raises(moeq.FileFormatError, match=f"part 1.safetensors: {message}"):
            moeq.Checkpoint(folder)
    (folder / "blob1").unlink()
    with pytest.raises(FileNotFoundError, match=r"part 1\.safetensors"):
        moeq.Checkpoint(folder)
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(moeq.FileFormatError, match="outside its folder"):
        moeq.Checkpoint(folder)


@pytest.mark.parametrize(("first", "count"), [(1, 3), (0, 3), (0, 2)])
def test_a_missing_shard_is_named_without_an_index(simple, first, count):
    paths = [simple.folder / f"model-{first + i:05}-of-{count:05}.safetensors" for i in range(3)]
    (simple.folder / "model.safetensors").rename(paths[0])
    for path in paths[1:]:
        save_file({path.name: torch.ones(1)}, path)
    assert np.array_equal(moeq.Checkpoint(simple.folder).layer(0)(X), simple.y)
    missing = paths[1 + first]
    missing.unlink()
    with pytest.raises(FileNotFoundError, match=missing.name):
        moeq.Checkpoint(simple.folder)


UP = BLOCK + "experts.1.up_proj."


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blk.0.ffn_up_exps.0.numa.0.weight": torch.zeros(4)}, "ktransformers.*the checkpoint that it was made from"),
        ({UP + "bias": torch.ones(8)}, "up_proj.bias' is part of the layer"),
        ({UP + "weight": torch.ones(8, HIDDEN).half()}, "is f16, and is not stored as the first expert's f32"),
        ({UP + "weight": torch.ones(HIDDEN, 8)}, r"has shape \[384, 8\], and must have \[8, 384\]"),
        ({UP + "weight": torch.ones(8, HIDDEN, dtype=torch.int16)}, "holds 'I16'"),
        (
            {UP + "weight": random_bytes(8, HIDDEN // 2), UP + "weight_scale": torch.ones(8, HIDDEN // 32)},
            "neither MXFP4 nor NVFP4",
        ),
        ({UP + "weight": torch.ones(8, HIDDEN).to(FP8)}, "has no tensor .*up_proj.weight_scale"),
        (
            {UP + "weight": torch.ones(8, HIDDEN).to(FP8), UP + "weight_scale": torch.ones(2, 2)},
            "is not a scale for each",
        ),
    ],
)
def test_tensors_that_would_run_wrongly_are_refused(simple, changes, message):
    with pytest.raises(ValueError, match=message):
        moeq.Checkpoint(write(simple.folder, simple.tensors | changes)).layer(0)


def test_damage_to_any_header_byte_is_an_error_or_harmless(simple):
    path = simple.folder / "model.safetensors"
    whole = path.read_bytes()
    for at in range(8 + struct.unpack_from("<Q", whole)[0]):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with contextlib.suppress(ValueError):
            assert np.array_equal(moeq.Checkpoint(simple.folder).layer(0)(X), simple.y), at
