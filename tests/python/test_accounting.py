"""Every tensor and quantization key is used, is known to be harmless, or refuses the load by name."""

import json
import random
import re

import gguf
import numpy as np
import pytest
import torch

import moeq
from models import Model, decode, experts_output, relative_l2, write_gguf
from moeq.transformers import from_pretrained
from quantized import compress, scheme_of
from releases import LAYOUTS, X, assert_true, described, make_release, modelopt_nvfp4, release_of, save

REFUSALS = (moeq.UnsupportedError, moeq.FileFormatError)


def load_layers(path):
    checkpoint = moeq.Checkpoint(path)
    return [checkpoint.layer(number, repack=False) for number in checkpoint.moe_layers]


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("packing", [{}, {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}])
@pytest.mark.parametrize("stored", [0x88888888, 0x77777777, 0])
def test_symmetric_gptq_has_a_zero_point_of_8_whatever_is_stored(tmp_path, packing, stored):
    release = release_of("gptq")
    release.config["quantization_config"] |= {"sym": True, **packing}
    for name, tensor in release.tensors.items():
        if name.endswith("qzeros"):
            release.tensors[name] = torch.full(tensor.shape, stored).int()
    assert_true(release.write(tmp_path), release)


@pytest.mark.parametrize("stale_file", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_copies(tmp_path, stale_file):
    release = release_of("bf16")
    stale = {name: -tensor for name, tensor in release.tensors.items() if "up_proj" in name or "o_proj" in name}
    stale["model.norm.weight"] = release.tensors["model.norm.weight"]
    release.write(tmp_path, {"m.safetensors": release.tensors, stale_file: stale})
    write_index(tmp_path, dict.fromkeys(release.tensors, "m.safetensors") | {"model.norm.weight": stale_file})
    assert_true(tmp_path, release)


@pytest.mark.parametrize("shard_is_listed", [False, True])
def test_stale_fp8_experts_that_the_index_omits_are_not_read(tmp_path, shard_is_listed):
    release = release_of("int4")
    stale = {name: tensor for name, tensor in release_of("fp8").tensors.items() if ".experts." in name}
    release.write(tmp_path, {"new.safetensors": release.tensors, "old.safetensors": stale | {"mtp.norm": X}})
    listed = {"mtp.norm": "old.safetensors"} if shard_is_listed else {}
    write_index(tmp_path, dict.fromkeys(release.tensors, "new.safetensors") | listed)
    assert_true(tmp_path, release)


@pytest.mark.parametrize(
    "attention",
    [
        scheme_of("W8A16", strategy="channel", group_size=None),
        scheme_of("W8A16", strategy="group", group_size=32),
        scheme_of("W4A16_ASYM", num_bits=8),
        scheme_of("W4A16", num_bits=2),
    ],
)
def test_attention_may_have_another_width_than_the_experts(tmp_path, attention):
    experts = scheme_of("W4A16", group_size=32)
    release = make_release(
        described(experts, attention),
        lambda name, weight: compress(experts if ".experts." in name else attention, *weight.shape, weight),
    )
    assert "model.layers.0.self_attn.q_proj.weight_packed" in release.tensors
    assert_true(release.write(tmp_path), release)


@pytest.mark.parametrize("modules", ["o_proj", "down_proj", "_proj"])
def test_inputs_are_multiplied_by_modelopts_pre_quant_scale(tmp_path, modules):
    def quantize(name, weight):
        parts, values = modelopt_nvfp4(weight)
        factors = (torch.rand(weight.shape[1]) * 1.5 + 0.25).bfloat16()
        return (parts | {"pre_quant_scale": factors}, values * factors) if modules in name else (parts, values)

    release = make_release({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ", "pre_quant_scale": True}, quantize)
    assert_true(release.write(tmp_path), release)
    name = "model.layers.1.self_attn.o_proj.weight"
    np.testing.assert_allclose(moeq.Checkpoint(tmp_path).tensor(name).dequantize(), release.true[name], rtol=1e-6)


@pytest.mark.parametrize("gone", [0, 1, 2])
@pytest.mark.parametrize(
    "names",
    [
        [f"model-{i:05}-of-00003" for i in (1, 2, 3)],
        [f"model-{i:05}-of-00003" for i in (0, 1, 2)],
        [f"model-{i:05}-of-00002" for i in (0, 1, 2)],
        [f"model-{i:05}-of-000003" for i in (1, 2, 3)],
        [f"model-{i}-of-3" for i in (1, 2, 3)],
        ["first", "second", "third"],
    ],
    ids=lambda names: names[0] + names[2],
)
def test_a_missing_shard_is_an_error_that_names_what_is_missing(tmp_path, names, gone):
    release = release_of("bf16")
    parts = ["layers.0.", "layers.1.mlp.experts.7.", ""] if gone == 1 else ["layers.0.", "norm.", ""]
    shards = {f"{name}.safetensors": {} for name in names}
    for name, tensor in release.tensors.items():
        next(shard for part, shard in zip(parts, shards.values(), strict=True) if part in name)[name] = tensor
    assert len(load_layers(release.write(tmp_path, shards))) == 2
    (tmp_path / f"{names[gone]}.safetensors").unlink()
    missing = ["layers.0.", "layers.1.mlp.experts.7.", "layers.1."][gone]
    with pytest.raises((FileNotFoundError, moeq.FileFormatError), match=f"{names[gone]}|{missing}"):
        moeq.Checkpoint(tmp_path)


def write_with_keys(model, path, keys):
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in ({f"{model.architecture}.{key}": value for key, value in model.keys.items()} | keys).items():
        writer.add_uint32(key, value)
    return write_gguf(path, writer, model.tensors)


@pytest.mark.parametrize("key", ["prism.hadamard.version", "prism.hadamard.block_size", "qwen3moe.weight_rotation"])
def test_a_rotation_that_is_not_described_in_full_is_refused(cli, tmp_path, key):
    path = write_with_keys(Model(), tmp_path / "m.gguf", {key: 1})
    with pytest.raises(moeq.UnsupportedError, match=r"(prism\.hadamard|weight_rotation).*rotat"):
        moeq.Checkpoint(path)
    assert "rotat" in cli("verify", path, status=2).stderr


@pytest.mark.parametrize("load", [moeq.Checkpoint, from_pretrained])
def test_an_unknown_rotation_in_a_folder_is_refused(tmp_path, load):
    (release_of("bf16").write(tmp_path) / "hadamard_packing.json").write_text('{"block_size": 128}')
    with pytest.raises(moeq.UnsupportedError, match=r"hadamard_packing\.json.*rotat"):
        load(tmp_path)


def test_a_gguf_scale_multiplies_its_tensor(tmp_path):
    model, factors = Model(layers=(0,)), np.exp2(np.arange(-4, 2, dtype=np.float32))
    banks = [model.values(0, f"{name}_exps") * factors[:, None, None] for name in ("gate", "up", "down")]
    model.tensors |= {
        f"blk.0.ffn_{name}_exps.scale": (factors.view(np.uint8), "f32") for name in ("gate", "up", "down")
    }
    model.tensors["token_embd.scale"] = (factors[:1].view(np.uint8), "f32")
    checkpoint, x = moeq.Checkpoint(model.write(tmp_path / "m.gguf")), model.tokens()
    layer = checkpoint.layer(0, precision="f32")
    assert relative_l2(layer(x), experts_output(*banks, x, *layer.route(x))) < 1e-5
    assert np.array_equal(checkpoint.tensor("blk.0.ffn_up_exps.weight").dequantize(), banks[1])
    embeddings = decode(*model.tensors["token_embd.weight"]) * factors[0]
    assert np.array_equal(checkpoint.tensor("token_embd.weight").dequantize(), embeddings)


def unknown_name(rng):
    word = "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=6))
    return rng.choice(["{}", "weight_{}", "{}_scale", "{}_zero", "input_{}", "{}_idx"]).format(word)


def assert_refused(load, path, name):
    with pytest.raises(REFUSALS, match=re.escape(name)):
        load(path)


def loaders_of(name):
    """Those that read the module which has this tensor."""
    matrix = name.rpartition(".")[0] + ".weight"
    return [from_pretrained, load_layers if ".mlp." in name else lambda path: moeq.Checkpoint(path).tensor(matrix)]


def some_of_each_part(rng, release):
    """For attention and for experts, a tensor of each kind that a module has."""
    kinds = {}
    for name in rng.sample(sorted(release.tensors), len(release.tensors)):
        if "_proj." in name:
            kinds[".mlp." in name, name.rpartition(".")[2]] = name
    return kinds.values()


@pytest.mark.parametrize("layout", LAYOUTS)
class TestEachLayout:
    def test_published_extras_load(self, tmp_path, layout):
        release = release_of(layout)
        for name, tensor in list(release.tensors.items()):
            if "layers.1." in name:  # the layers for later tokens, as two makers name them
                release.tensors[name.replace("layers.1", "layers.2")] = tensor.clone()
                release.tensors[name.replace("model.layers.1", "mtp.layers.0")] = tensor.clone()
            if "_proj." in name:
                release.tensors[name.rpartition(".")[0] + ".input_scale"] = torch.rand(())
        extras = ["model.layers.0.self_attn." + end for end in ("k_scale", "v_proj.v_scale", "rotary_emb.inv_freq")]
        extras += ["model.layers.2.eh_proj.weight", "model.visual.blocks.0.attn.qkv.weight", "vision_tower.norm.bias"]
        release.tensors |= {name: torch.rand(1) for name in extras}
        if quantization := release.config["quantization_config"]:
            quantization |= {"kv_cache_scheme": {"num_bits": 8}, "ignore": ["lm_head"], "activation_scheme": "static"}
        assert_true(release.write(tmp_path), release)

    def test_an_unknown_tensor_is_refused_by_name(self, tmp_path, layout):
        rng = random.Random(layout)
        modules = [name.rpartition(".")[0] for name in some_of_each_part(rng, release_of(layout))]
        for module in [*modules, "model.layers.1.mlp.gate", "model.layers.0.mlp", "model.layers.0.mlp.experts"]:
            release, name = release_of(layout), f"{module}.{unknown_name(rng)}"
            release.tensors[name] = torch.rand(rng.choice([1, 128, 256])) + 1
            for load in loaders_of(name):
                assert_refused(load, release.write(tmp_path), name)

    def test_a_missing_tensor_is_refused_by_name(self, tmp_path, layout):
        for name in [*some_of_each_part(random.Random(layout), release_of(layout)), "model.layers.1.mlp.gate.weight"]:
            release = release_of(layout)
            del release.tensors[name]
            release.write(tmp_path)
            if name.endswith((".input_scale", ".weight_shape")):  # the others say as much
                assert_true(tmp_path, release)
                continue
            for load in loaders_of(name):
                with pytest.raises(ValueError, match=re.escape(name.removesuffix("_packed"))):
                    load(tmp_path)

    def test_an_unknown_key_is_refused_by_name(self, tmp_path, layout):
        rng = random.Random(layout)
        for value in (True, 2, "yes", {"size": 32}, [1]):
            release, key = release_of(layout), unknown_name(rng)
            sections = [release.config["quantization_config"]]
            for group in (sections[0] or {}).get("config_groups", {}).values():
                sections += [group, group["weights"]]
            if sections[0] is None:
                sections, key = [release.config], "quantize_" + key
            rng.choice(sections)[key] = value
            for load in (moeq.Checkpoint, from_pretrained):
                assert_refused(load, release.write(tmp_path), key)


@pytest.mark.parametrize("file", ["hf_quant_config.json", "quantize_config.json", "quant_config.json"])
def test_a_quantizers_own_file_counts(tmp_path, file):
    release = release_of("gptq")
    release.tensors |= {name: tensor + 0x11111111 for name, tensor in release.tensors.items() if "qzeros" in name}
    settings = release.config.pop("quantization_config") | {"sym": True}
    (release.write(tmp_path) / file).write_text(json.dumps(settings), "utf-8-sig")
    assert_true(tmp_path, release)
    (tmp_path / file).write_text(json.dumps(settings | {"outlier_columns": 4}))
    assert_refused(moeq.Checkpoint, tmp_path, "outlier_columns")


def test_a_tensor_that_the_index_names_must_be_there(tmp_path):
    release, name = release_of("modelopt"), "model.layers.0.self_attn.o_proj.pre_quant_scale"
    save(release.tensors, release.write(tmp_path) / "m.safetensors")
    write_index(tmp_path, dict.fromkeys([*release.tensors, name], "m.safetensors"))
    for load in loaders_of(name):
        assert_refused(load, tmp_path, name)


@pytest.mark.parametrize("seed", range(10))
def test_gguf_files_are_accounted_for(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "m.gguf"
    needed = rng.choice([name for name in Model().tensors if "_exps" in name or "gate_inp" in name])
    model, added = Model(), needed.replace("weight", unknown_name(rng))
    model.add(np.random.default_rng(seed), added, "f32", (6,))
    assert_refused(load_layers, model.write(path), added)
    assert_refused(lambda path: moeq.Checkpoint(path).tensor(needed), path, added)

    model = Model()
    key = rng.choice(["quantize.{}", "general.quantization_{}", "fork.{}.scale", "qwen3moe.quant_{}"])
    key = key.format(unknown_name(rng))
    assert_refused(moeq.Checkpoint, write_with_keys(model, path, {key: 1}), key)
    usual = dict.fromkeys(["general.quantization_version", "general.file_type", "quantize.imatrix.chunks_count"], 2)
    assert len(load_layers(write_with_keys(model, path, usual))) == 2
    del model.tensors[needed]
    assert_refused(load_layers, model.write(path), needed)


def test_awq_has_the_zero_points_that_it_stores(tmp_path):
    release = release_of("awq")
    release.config["quantization_config"]["zero_point"] = False
    assert_true(release.write(tmp_path), release)


def test_zero_points_that_contradict_a_symmetric_scheme_are_refused(tmp_path):
    release = release_of("int4_asymmetric")
    release.config["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] = True
    assert_refused(load_layers, release.write(tmp_path), "weight_zero_point")


@pytest.mark.parametrize("asymmetric", ["self_attn", "experts"])
def test_a_modules_name_chooses_between_schemes_of_one_width(tmp_path, asymmetric):
    usual, other = scheme_of("W4A16", group_size=32), scheme_of("W4A16_ASYM", group_size=32)
    config = described(usual, other)
    config["config_groups"]["group_1"]["targets"] = [f"re:.*{asymmetric}"]
    release = make_release(config, lambda name, w: compress(other if asymmetric in name else usual, *w.shape, w))
    assert_true(release.write(tmp_path), release)
    release.tensors = {name: tensor for name, tensor in release.tensors.items() if "zero_point" not in name}
    assert_refused(from_pretrained, release.write(tmp_path), "weight_zero_point")


@pytest.mark.parametrize(
    "rules", [{"dynamic": {"+:.*lm_head": {"sym": False}}}, {"extra_config": {"a.b": {"sym": False}}}]
)
def test_a_rule_for_other_modules_leaves_gptq_symmetric(tmp_path, rules):
    release = release_of("gptq")
    release.config["quantization_config"] |= {"sym": True, **rules}
    release.tensors |= {name: tensor * 0 for name, tensor in release.tensors.items() if "qzeros" in name}
    assert_true(release.write(tmp_path), release)


@pytest.mark.parametrize("pattern", ["(.*)*(.*)*(.*)*x", "(" * 5000, "(?P<name>a)"])
def test_a_hostile_pattern_is_matched_quickly_or_refused(tmp_path, pattern):
    release = release_of("gptq")
    release.config["quantization_config"] |= {"sym": True, "dynamic": {pattern: {"sym": False}}}
    if pattern.endswith("x"):
        assert len(load_layers(release.write(tmp_path))) == 2
    else:
        assert_refused(moeq.Checkpoint, release.write(tmp_path), "cannot match")


def test_one_file_that_was_saved_over_shards_is_read(tmp_path):
    release = release_of("bf16")
    write_index(release.write(tmp_path), dict.fromkeys(release.tensors, "model-00001-of-00002.safetensors"))
    assert_true(tmp_path, release)


def test_the_config_may_name_the_weights_file(tmp_path):
    release = release_of("bf16")
    release.config["transformers_weights"] = "tuned.safetensors"
    stale = {name: -tensor for name, tensor in release.tensors.items()}
    release.write(tmp_path, {"model.safetensors": stale, "tuned.safetensors": release.tensors})
    del release.config["transformers_weights"]
    assert_true(tmp_path, release)


@pytest.mark.parametrize("module", ["self_attn.o_proj", "down_proj"])
def test_one_layer_cannot_lack_the_pre_quant_scale_of_the_others(tmp_path, module):
    release = release_of("modelopt")
    release.config["quantization_config"]["pre_quant_scale"] = True
    for name, matrix in release.true.items():
        if "layers.0." in name and module in name:
            release.tensors[name.replace("weight", "pre_quant_scale")] = torch.ones(matrix.shape[1])
    with pytest.raises(moeq.FileFormatError, match=r"layers\.1\..*pre_quant_scale"):
        from_pretrained(release.write(tmp_path))


def test_a_shared_expert_that_the_family_lacks_is_refused(tmp_path):
    release = release_of("bf16")
    for name, tensor in list(release.tensors.items()):
        release.tensors[name.replace("experts.0.", "shared_expert.")] = tensor.clone()
    assert_refused(load_layers, release.write(tmp_path), "shared_expert")


def test_notes_of_quantizers_load(tmp_path):
    release = release_of("gptq")
    release.config |= {"_pre_quantization_dtype": "float16", "quantization_bit": 0}
    release.config["quantization_config"] |= {"hyb_act": False, "v2": True, "train_bs": 8, "enable_full_range": False}
    assert len(load_layers(release.write(tmp_path))) == 2
    keys = ["general.quantizer", "general.quantization_method", "qwen3moe.logit_scale", "qwen3moe.attention.scale"]
    keys += ["qwen3moe.expert_group_scale", "qwen3moe.tensor_data_layout"]
    assert len(load_layers(write_with_keys(Model(), tmp_path / "m.gguf", dict.fromkeys(keys, 1)))) == 2


@pytest.mark.parametrize("key", ["qwen3moe.weight_scale", "qwen3moe.expert_permutation", "qwen3moe.awq.smooth"])
def test_a_forks_key_under_the_architecture_is_refused(tmp_path, key):
    assert_refused(moeq.Checkpoint, write_with_keys(Model(), tmp_path / "m.gguf", {key: 2}), key)


def test_a_whole_gguf_model_cannot_lack_a_block(tmp_path):
    model, rng = Model(layers=(0, 2)), np.random.default_rng(0)
    for layer in range(3):
        model.add(rng, f"blk.{layer}.attn_norm.weight", "f32", (model.hidden,))
    assert_refused(moeq.Checkpoint, model.write(tmp_path / "m.gguf"), "lacks block 1")
    model.add(rng, "blk.1.ffn_down.weight", "f32", (model.hidden, 32))
    assert moeq.Checkpoint(model.write(tmp_path / "m.gguf")).moe_layers == [0, 2]


def test_run_does_not_write_over_a_folders_config(cli, tmp_path):
    config = release_of("bf16").write(tmp_path) / "config.json"
    np.save(tmp_path / "x.npy", X.numpy())
    before = config.read_bytes()
    result = cli("run", tmp_path, "--layer", 0, "--input", tmp_path / "x.npy", "--output", config, status=2)
    assert "own file" in result.stderr and config.read_bytes() == before
