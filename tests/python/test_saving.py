"""save_pretrained, for a model whose experts are in moeq."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

import families
import moeq
from models import relative_l2
from moeq.transformers import accelerate, from_pretrained
from releases import logits, release_of


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3_moe", "q8_0"),
        ("gpt_oss", "mxfp4"),
        ("llama4", "q4_0"),
        ("nemotron_latent", "fp8_channel"),
        ("deepseek_v3", "nvfp4_hf"),
        ("gemma4", "int8"),
    ],
)
def test_quantized_experts_load_again_bit_for_bit(tmp_path, cli, name, format):
    model = accelerate(families.build(name), format)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path)
    assert torch.equal(logits(loaded), logits(model)) and loaded.generation_config.max_new_tokens == 7
    assert moeq.Checkpoint(tmp_path).weights(1).up.format == format
    assert " 0 failed" in cli("verify", tmp_path, "--isa", moeq.isas()[0]).stdout
    assert torch.equal(logits(from_pretrained(tmp_path, context=moeq.Context(ram_budget=300_000))), logits(model))


@pytest.mark.parametrize("layout", ["fp8", "mxfp4", "gptq_reordered", "int4_asymmetric", "fp8_tensor", "awq"])
def test_a_release_is_saved_over_itself(tmp_path, layout):
    model = from_pretrained(release_of(layout).write(tmp_path))
    (tmp_path / "tokenizer.json").write_text("{}")
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    names = {file.name for file in tmp_path.iterdir()}
    assert "tokenizer.json" in names and "model.safetensors" not in names and not any(n.startswith(".") for n in names)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4"])
def test_floats_are_saved_for_plain_transformers(tmp_path, name):
    model = families.build(name)
    want = logits(model)
    model.save_pretrained(tmp_path / "original")
    from_pretrained(tmp_path / "original").save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), want)


def test_plain_transformers_refuses_quantized_experts(tmp_path):
    accelerate(families.build("qwen3_moe"), "q8_0").save_pretrained(tmp_path)
    with pytest.raises(moeq.UnsupportedError, match=r"moeq\.transformers\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    families.edit_config(tmp_path, lambda config: config["quantization_config"].update(quant_method="not imported"))
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_later_version_and_a_lost_table_are_refused(tmp_path):
    accelerate(families.build("qwen3_moe"), "nvfp4_hf").save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    del index["weight_map"]["model.layers.1.mlp.experts.up.expert_scales"]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(moeq.FileFormatError, match=r"up\.header' counts 2"):
        from_pretrained(tmp_path)
    families.edit_config(tmp_path, lambda config: config["quantization_config"].update(version=2))
    with pytest.raises(moeq.UnsupportedError, match="reads version 1"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("old", [None, "single", "shards", "ours"])
def test_a_save_that_is_killed_at_any_step_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, old):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    before, folder, left = families.build("mixtral"), tmp_path / "model", []
    if old is not None:
        before = accelerate(before, "q4_0") if old == "ours" else before
        before.save_pretrained(folder, max_shard_size="1MB" if old == "shards" else "1GB")
    wanted = {"new": logits(model := accelerate(families.build("qwen3_moe"), "q8_0"))}
    wanted |= {"old": logits(from_pretrained(folder))} if old else {}
    with monkeypatch.context() as patch:
        for change in (os.replace, os.unlink):

            def copy_first(path, *arguments, change=change, **keywords):
                left.append(Path(shutil.copytree(folder, tmp_path / str(len(left)))))
                return change(path, *arguments, **keywords)

            patch.setattr(os, change.__name__, copy_first)
        model.save_pretrained(folder)
    found = []
    for copy in left:
        if not (copy / "config.json").exists():
            with pytest.raises(moeq.FileFormatError, match=r"no config\.json"):
                from_pretrained(copy)
            found.append("old")
            continue
        got = logits(from_pretrained(copy))
        found += [name for name, want in wanted.items() if torch.equal(got, want)]
    assert len(found) == len(left) and found == sorted(found, reverse=True) and set(found) == {"old", "new"}


def test_saves_into_one_folder_take_turns(tmp_path):
    models = [accelerate(families.build(name), "q8_0") for name in ("mixtral", "qwen3_moe")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path), models * 3))
    got = logits(from_pretrained(tmp_path))
    assert any(torch.equal(got, logits(model)) for model in models)


def test_what_would_lose_tensors_is_refused(tmp_path):
    release = release_of("int4")
    release.tensors["mtp.norm.weight"] = torch.ones(4)
    model = from_pretrained(release.write(tmp_path))
    with pytest.raises(FileExistsError, match=r"mtp\.norm\.weight"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not serializable"):
        type(model).save_pretrained(model, tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_a_folder_that_version_1_saved_opens(source_dir):
    folder = source_dir / "tests/saved/version-1"
    want = torch.tensor(json.loads((folder / "logits.json").read_text()))
    assert relative_l2(logits(from_pretrained(folder, dtype="float32", precision="f32"))[0, -1], want) < 1e-5


def test_parameters_and_memory_are_counted(tmp_path):
    model = families.build("qwen3_moe")
    parameters, footprint = model.num_parameters(), model.get_memory_footprint()
    routed = sum(tensor.numel() for name, tensor in model.named_parameters() if ".experts." in name)
    model.save_pretrained(tmp_path)
    for moved in (from_pretrained(tmp_path, "q8_0"), accelerate(model, "q8_0")):
        assert moved.num_parameters() == parameters and moved.num_parameters(only_trainable=True) <= parameters - routed
        assert moved.get_memory_footprint() == footprint - routed * 4 + routed * 34 // 32
