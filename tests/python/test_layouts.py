"""Layouts of releases, each against the library or the formula of its maker."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import families
import moeq
from models import Model, experts_output, relative_l2, write_gguf
from moeq.transformers import from_pretrained
from quantized import QUANTIZERS, auto_round, compress, mlx_quantizes, scheme_of, transformers_decodes
from releases import X, assert_true, described, logits, make_release, release_of, save


def formats_of(folder):
    weights = moeq.Checkpoint(folder).weights(0)
    return weights.gate.format, weights.up.format, weights.down.format


def stack_experts(tensors, module):
    """From a tensor for each expert to one for all."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if ".experts.0." in name):
        bank = [tensors[name.replace("experts.0.", f"experts.{e}.")] for e in range(families.EXPERTS)]
        stacked[name.replace("experts.0.", module)] = torch.stack(bank)
    return stacked


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        ("auto_round:auto_gptq", 2),
        ("auto_round:auto_gptq", 3),
        ("auto_round:auto_gptq", 4),
        ("auto_round:auto_gptq", 8),
        ("auto_round:auto_awq", 4),
        ("auto_round", 4),
    ],
)
def test_auto_round(tmp_path, packing, bits, symmetric):
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": bits, "group_size": 32, "sym": symmetric}
    quantize = auto_round(packing, bits, symmetric)
    release = make_release(
        config | {"data_type": "int", "autoround_version": "0.16.1"}, lambda name, weight: quantize(weight)
    )
    assert_true(release.write(tmp_path), release)
    assert set(formats_of(tmp_path)) == {"uint8" if bits == 8 else "int4"}


def test_modules_may_have_different_widths(tmp_path):
    own = {"bits": 8, "group_size": 32, "sym": False}
    config = {
        "quant_method": "auto-round",
        "packing_format": "auto_round:auto_gptq",
        "bits": 4,
        "group_size": 32,
        "sym": True,
    }
    narrow, wide = auto_round("auto_round:auto_gptq", 4, True), auto_round("auto_round:auto_gptq", 8, False)
    release = make_release(
        config | {"extra_config": {".*down_proj": own}},
        lambda name, weight: (wide if "down" in name else narrow)(weight),
    )
    assert_true(release.write(tmp_path), release)
    assert formats_of(tmp_path) == ("int4", "int4", "uint8")


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        (scheme_of("W8A16", strategy="channel", group_size=None), "uint8"),
        (scheme_of("W4A16_ASYM", num_bits=8), "uint8"),
        (scheme_of("W4A16", num_bits=2), "int4"),
        (scheme_of("W4A16_ASYM", num_bits=6), "uint6"),
        (scheme_of("W4A16", num_bits=5), "uint5"),
        (scheme_of("W4A16", num_bits=7), "uint8"),
    ],
)
def test_compressed_tensors_integers_of_any_width(tmp_path, scheme, format):
    release = make_release(described(scheme), lambda name, weight: compress(scheme, *weight.shape, weight))
    assert_true(release.write(tmp_path), release)
    assert set(formats_of(tmp_path)) == {format}


def mlx_release(scheme):
    release = make_release(None, lambda name, weight: mlx_quantizes(weight, **scheme))
    own = {}
    for module in ("model.layers.0.mlp.gate", "model.layers.1.mlp.gate", "model.embed_tokens", "lm_head"):
        own[module] = {"group_size": 32, "bits": 8}
        parts, release.true[f"{module}.weight"] = mlx_quantizes(release.true[f"{module}.weight"], **own[module])
        release.tensors |= {f"{module}.{key}": part for key, part in parts.items()}
    release.config |= dict.fromkeys(["quantization", "quantization_config"], scheme | own)
    release.tensors = stack_experts(release.tensors, "switch_mlp.")
    return release


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        *(({"group_size": 64, "bits": bits}, "int4" if bits <= 4 else f"uint{bits}") for bits in (2, 3, 4, 5, 6, 8)),
        ({"group_size": 32, "bits": 4, "mode": "mxfp4"}, "mxfp4_hf"),
        ({"group_size": 16, "bits": 4, "mode": "nvfp4"}, "nvfp4_hf"),
        ({"group_size": 32, "bits": 8, "mode": "mxfp8"}, "mxfp8"),
    ],
)
def test_mlx(tmp_path, cli, scheme, format):
    release = mlx_release(scheme)
    assert_true(release.write(tmp_path), release)
    assert set(formats_of(tmp_path)) == {format}
    assert " 0 failed" in cli("verify", tmp_path).stdout


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_mlx_weights_stream_and_export(tmp_path, bits):
    checkpoint = moeq.Checkpoint(mlx_release({"group_size": 64, "bits": bits}).write(tmp_path))
    layer, stored = checkpoint.layer(0), checkpoint.weights(0).down.dequantize()
    assert torch.equal(checkpoint.layer(0, context=moeq.Context(ram_budget=200_000))(X), layer(X))
    halves = [down.dequantize() for _, _, down in layer.experts.export(3, 2)]
    assert np.array_equal(np.concatenate(halves, 1), stored[3])


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_fused_gate_and_up_each_get_their_own_biases(tmp_path, name):
    """gpt-oss has their rows in turns."""
    families.build(name).save_pretrained(tmp_path, save_original_format=False)
    tensors, module = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.gate_up_proj"
    if name == "gpt_oss":
        for key in (module, module.replace("gate_up", "down")):
            tensors[key] = tensors[key].mT.contiguous()
    parts, true = mlx_quantizes(tensors[module], group_size=32, bits=4)
    tensors[module] = parts.pop("weight")
    save(tensors | {f"{module}.{key}": part for key, part in parts.items()}, tmp_path / "fused")
    (tmp_path / "fused").replace(tmp_path / "model.safetensors")
    families.edit_config(tmp_path, lambda config: config.update(quantization={"group_size": 32, "bits": 4}))
    weights = moeq.Checkpoint(tmp_path).weights(0)
    gate, up = (true[:, ::2], true[:, 1::2]) if name == "gpt_oss" else true.chunk(2, 1)
    assert relative_l2(weights.gate.dequantize(), gate) < 1e-6 and relative_l2(weights.up.dequantize(), up) < 1e-6


def test_a_family_whose_other_weights_mlx_changes_is_refused_as_a_whole(tmp_path):
    families.build("qwen3_next").save_pretrained(tmp_path)
    save(stack_experts(load_file(tmp_path / "model.safetensors"), "switch_mlp."), tmp_path / "stacked")
    (tmp_path / "stacked").replace(tmp_path / "model.safetensors")
    assert moeq.Checkpoint(tmp_path).moe_layers == [0, 1]
    with pytest.raises(moeq.UnsupportedError, match="MLX changes"):
        from_pretrained(tmp_path)


def test_transformers_fused_fp8_with_static_scales(tmp_path):
    release = release_of("bf16")
    release.config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
    }
    release.tensors = {name: tensor for name, tensor in release.tensors.items() if ".experts." not in name}
    release.true = {name: tensor for name, tensor in release.true.items() if ".experts." not in name}
    for layer in (0, 1):
        for name, halves, shape in (("gate_up_proj", 2, (8, 256, 256)), ("down_proj", 1, (8, 256, 128))):
            codes, scales = (torch.randn(shape) * 30).to(torch.float8_e4m3fn), torch.rand(8, halves, 1) / 200
            module = f"model.layers.{layer}.mlp.experts.{name}"
            release.tensors |= {
                module: codes,
                f"{module}_scale_inv": scales,
                f"{module}_activation_scale": torch.rand(8),
            }
            release.true[module] = transformers_decodes(codes, scales)
    assert_true(release.write(tmp_path), release)


def test_glm_5_in_block_fp8(tmp_path):
    model = families.build("glm_moe_dsa", moe_intermediate_size=128)
    model.save_pretrained(tmp_path)
    stored, true = (load_file(tmp_path / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if "experts." in name]:
        parts, true[name] = QUANTIZERS["fp8"][2](stored[name])
        stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    model = type(model).from_pretrained(None, config=model.config, state_dict=true).requires_grad_(False)
    save(stored, tmp_path / "fp8")
    (tmp_path / "fp8").replace(tmp_path / "model.safetensors")
    families.edit_config(tmp_path, lambda config: config.update(quantization_config=QUANTIZERS["fp8"][0]))
    assert relative_l2(moeq.Checkpoint(tmp_path).layer(1, precision="f32")(X), model.model.layers[1].mlp(X)) < 1e-5
    assert relative_l2(logits(from_pretrained(tmp_path, precision="f32")), logits(model)) < 1e-5


def test_a_repeated_language_model_prefix(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe", text_config=families.build("qwen3_5_moe").config.to_dict(), vision_config=vision
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    config.save_pretrained(tmp_path)
    renamed = {
        name.replace("language_model.", "language_model." * 3).replace("visual.", "language_model.visual."): one
        for name, one in model.state_dict().items()
    }
    save(renamed, tmp_path / "model.safetensors")
    families.edit_config(tmp_path, lambda saved: saved.update(architectures=[type(model).__name__]))
    assert moeq.Checkpoint(tmp_path).moe_layers == [0, 1]
    assert relative_l2(logits(from_pretrained(tmp_path, precision="f32")), logits(model)) < 1e-5


def test_a_scale_of_merged_gate_and_up_in_gguf(tmp_path):
    model, factors = Model(layers=(0,)), np.exp2(np.linspace(-4, 3, 6, dtype=np.float32))
    gate, up, down = (model.values(0, f"{name}_exps") for name in ("gate", "up", "down"))
    halves = [model.tensors.pop(f"blk.0.ffn_{name}_exps.weight")[0] for name in ("gate", "up")]
    model.tensors["blk.0.ffn_gate_up_exps.weight"] = np.concatenate(halves, 1), "q4_k"
    model.tensors["blk.0.ffn_gate_up_exps.scale"] = factors.view(np.uint8), "f32"
    layer, x, spread = (
        moeq.Checkpoint(model.write(tmp_path / "m.gguf")).layer(0, precision="f32"),
        model.tokens(),
        factors[:, None, None],
    )
    assert relative_l2(layer(x), experts_output(gate * spread, up * spread, down, x, *layer.route(x))) < 1e-5


def rotation(cols, block, signs):
    """The matrix that an input is multiplied by."""
    sylvester = np.ones((1, 1))
    while len(sylvester) < block:
        sylvester = np.kron([[1, 1], [1, -1]], sylvester) / np.sqrt(2)
    return np.kron(np.eye(cols // block), sylvester) * (signs[cols] if signs else 1)


def random_signs(*widths):
    return {width: np.random.default_rng(width).choice([-1, 1], width).tolist() for width in widths}


@pytest.mark.parametrize("signs", [{}, random_signs(64, 256)], ids=["identity", "explicit"])
@pytest.mark.parametrize("rotated", [("gate", "up", "down"), ("up",), ("down",)])
def test_rotated_experts_in_gguf(tmp_path, cli, rotated, signs):
    model, path = Model(layers=(0,)), tmp_path / "m.gguf"
    writer = gguf.GGUFWriter(path, model.architecture)
    keys = {
        "version": 1,
        "block_size": 64,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signs else "identity",
        "weight_names": [f"blk.0.ffn_{name}_exps.weight" for name in rotated],
        "sign_widths": list(signs),
        "sign_values": [sign for own in signs.values() for sign in own],
    }
    adders = {int: writer.add_uint32, str: writer.add_string, list: writer.add_array}
    for prefix, own in (("qwen3moe", model.keys), ("prism.hadamard", keys)):
        for key, value in own.items():
            adders[type(value)](f"{prefix}.{key}", value)
    banks = {name: model.values(0, f"{name}_exps") for name in ("gate", "up", "down")}
    banks |= {name: banks[name] @ rotation(banks[name].shape[2], 64, signs) for name in rotated}
    layer, x = moeq.Checkpoint(write_gguf(path, writer, model.tensors)).layer(0, precision="f32"), model.tokens()
    assert relative_l2(layer(x), experts_output(*banks.values(), x, *layer.route(x))) < 1e-5
    assert " 0 failed" in cli("verify", path).stdout


def write_rotated(folder, stacked_names):
    signs = random_signs(128, 256)
    release = release_of("bf16")
    release.config.pop("quantization_config")
    names = [name for name in release.true if name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight"))]
    for name in names:
        release.tensors[name] = (
            release.true[name].double() @ torch.from_numpy(rotation(release.true[name].shape[1], 128, signs)).T
        ).float()
    listed = sorted({re.sub(r"experts\.\d+", "experts", name) for name in names}) if stacked_names else names
    manifest = {
        "schema_version": 1,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "signs": signs,
        "transform": {"name": "normalized-signed-sylvester-walsh-hadamard", "block_size": 128, "sign_mode": "explicit"},
        "tensors": [
            {"name": name, "axis": -1, "role": "inverse-after-lookup" if "embed" in name else "fold-before-matmul"}
            for name in listed
        ],
    }
    (release.write(folder) / "hadamard_packing.json").write_text(json.dumps(manifest))
    return release, manifest


@pytest.mark.parametrize("stacked_names", [False, True])
def test_a_rotated_folder(tmp_path, stacked_names):
    release, _ = write_rotated(tmp_path, stacked_names)
    assert_true(tmp_path, release)
    from_pretrained(tmp_path, dtype="float32").save_pretrained(tmp_path / "saved")
    assert_true(tmp_path / "saved", release)
    assert moeq.Checkpoint(tmp_path / "saved").weights(0).down.hadamard_block == 128


@pytest.mark.parametrize("location", ["weight_input", "input"])
def test_compressed_tensors_rotations_load_only_if_they_are_folded_in(tmp_path, location):
    release, uses = (
        release_of("int4"),
        [{"location": one, "targets": ["Linear"]} for one in ("weight_output", location)],
    )
    release.config["quantization_config"]["transform_config"] = {
        "config_groups": {"R1": {"type": "hadamard", "apply": uses}}
    }
    if location == "weight_input":
        assert_true(release.write(tmp_path), release)
    else:
        with pytest.raises(moeq.UnsupportedError, match=r"transform_config.*rotated"):
            moeq.Checkpoint(release.write(tmp_path))


def test_llama_cpps_conversion_of_a_rotated_folder(tmp_path, llama_cpp_source):
    release, _ = write_rotated(tmp_path, stacked_names=True)
    families.edit_config(tmp_path, lambda config: config.update(architectures=["Qwen3MoeForCausalLM"]))
    families.convert_to_gguf(llama_cpp_source, {"qwen3_moe": tmp_path})
    assert_true(tmp_path / "m.gguf", release)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["tensors"].append({"name": "layers.0.o.weight", "axis": -1}), "no such matrix"),
        (lambda manifest: manifest["signs"].pop(128), "no signs for the 128"),
        (lambda manifest: manifest["signs"][128].pop(), "1 and -1"),
        (lambda manifest: manifest["transform"].update(block_size=96), "power of two"),
        (
            lambda manifest: manifest.update(
                tensors=[one for one in manifest["tensors"] if ".3.up" not in one["name"]]
            ),
            "first expert",
        ),
    ],
)
def test_a_rotation_that_does_not_fit_is_refused(tmp_path, change, message):
    _, manifest = write_rotated(tmp_path, stacked_names=False)
    change(manifest)
    (tmp_path / "hadamard_packing.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        moeq.Checkpoint(tmp_path).layer(0)
