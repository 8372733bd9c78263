"""moeq.transformers, against plain transformers."""

import gc
import json
import os
import re
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import families
import moeq
from families import FAMILIES, VOCABULARY, convert_to_gguf, edit_config
from models import relative_l2
from moeq.transformers import accelerate, from_pretrained
from quantized import QUANTIZERS

TOKENS = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1))


def logits(model):
    with torch.no_grad():
        return model(TOKENS, use_cache=False)[0].float()


def expert_parameters(model):
    return [tensor for name, tensor in model.named_parameters() if ".experts." in name]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_keeps_its_logits_when_accelerated_and_when_loaded(tmp_path, name):
    model = families.build(name)
    want = logits(model)
    families.save(name, model, tmp_path)
    originals = [weakref.ref(tensor) for tensor in expert_parameters(model)]
    assert accelerate(model, precision="f32") is model
    assert relative_l2(logits(model), want) < 1e-5
    gc.collect()
    assert originals and not any(original() is not None for original in originals)

    loaded = from_pretrained(tmp_path, precision="f32")
    assert type(loaded) is type(model) and not expert_parameters(loaded)
    assert relative_l2(logits(loaded), want) < 1e-5


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_both_ways_of_quantizing_agree(tmp_path, name):
    model = families.build(name).bfloat16()
    want = logits(model)
    model.save_pretrained(tmp_path)
    accelerate(model, "Q6_K", down_format="q8_0")
    kernels = next(m for m in model.modules() if isinstance(m, moeq.torch.Experts)).operator.explain(1)
    assert re.search(r"up: .* q6_k x .*\ndown: .* q8_0 x ", kernels)
    errors = (logits(model) - want).norm(dim=-1) / want.norm(dim=-1)
    assert 0 < errors.median() < 0.1
    loaded = from_pretrained(tmp_path, "q6_k", down_format="q8_0")
    assert loaded.dtype == torch.bfloat16
    x, ids, shares = torch.randn(5, 256), torch.randint(8, (5, 3)), torch.rand(5, 3)
    first, second = (next(m for m in one.modules() if isinstance(m, moeq.torch.Experts)) for one in (model, loaded))
    assert torch.equal(first(x, ids, shares), second(x, ids, shares))


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_quantized_release_matches_its_own_librarys_decoding(tmp_path, kind):
    """Attention and the shared expert are quantized too, as in real releases."""
    config, format, quantize = QUANTIZERS[kind]
    model = families.build("qwen2_moe", moe_intermediate_size=128, shared_expert_intermediate_size=128)
    stored, decoded = {}, {}
    model.save_pretrained(tmp_path)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        parts, decoded[name] = quantize(tensor) if name.endswith("_proj.weight") else (None, tensor)
        stored |= {name: tensor} if parts is None else {name[:-6] + key: part for key, part in parts.items()}
    save_file({name: tensor.float().contiguous() for name, tensor in decoded.items()}, tmp_path / "model.safetensors")
    want = logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))

    (tmp_path / "model.safetensors").unlink()
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda saved: saved.update(quantization_config=config))
    loaded = from_pretrained(tmp_path, precision="f32")
    assert f" {format} x" in loaded.model.layers[0].mlp.experts.moeq.operator.explain(1)
    assert relative_l2(logits(loaded), want) < 1e-5
    with pytest.raises(ValueError, match="does not requantize"):
        from_pretrained(tmp_path, "q4_0")


def test_gpt_oss_runs_from_its_mxfp4_blocks(tmp_path):
    model = families.build("gpt_oss")
    model.save_pretrained(tmp_path)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            experts, cols, rows = stored.pop(name).shape
            blocks = stored[name + "_blocks"] = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
            scales = stored[name + "_scales"] = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            parameter.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file(stored, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda saved: saved.update(quantization_config={"quant_method": "mxfp4"}))
    assert relative_l2(logits(from_pretrained(tmp_path, precision="f32")), logits(model)) < 1e-5


GGUF_FAMILIES = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "granitemoeshared", "gpt_oss"]
GGUF_FAMILIES += ["glm4_moe", "glm4_moe_lite", "minimax_m2", "deepseek_v2_lite", "deepseek_v3"]


@pytest.fixture(scope="module")
def gguf_folders(tmp_path_factory, llama_cpp_source):
    folders = {name: tmp_path_factory.mktemp(name) for name in GGUF_FAMILIES}
    for name, folder in folders.items():
        families.save(name, families.build(name, **({"head_dim": 64} if name == "qwen3_moe" else {})), folder)
    convert_to_gguf(llama_cpp_source, folders)
    return folders


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_llama_cpps_conversion_keeps_the_logits(gguf_folders, name):
    folder = gguf_folders[name]
    want = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    loaded = from_pretrained(folder / "m.gguf", config=folder, precision="f32")
    assert relative_l2(logits(loaded), want) < 1e-5
    if name.startswith("qwen"):
        assert relative_l2(logits(from_pretrained(folder, gguf_file="m.gguf", precision="f32")), want) < 1e-5
    else:
        with pytest.raises(moeq.UnsupportedError, match="pass config="):
            from_pretrained(folder / "m.gguf")


def test_a_gguf_file_with_the_wrong_config_is_refused(gguf_folders):
    with pytest.raises(ValueError, match="has no place"):
        from_pretrained(gguf_folders["qwen2_moe"] / "m.gguf", config=gguf_folders["qwen3_moe"])


def test_generation_keeps_its_tokens_and_its_settings(tmp_path):
    model = families.build("granitemoe")
    model.generation_config.max_new_tokens = 6
    model.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(tmp_path, precision="f32").generate(TOKENS), model.generate(TOKENS))


def test_a_multimodal_model_loads_in_the_type_of_its_files(tmp_path):
    text = families.build("qwen3_5_moe").config
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.AutoConfig.for_model("qwen3_5_moe", text_config=text.to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(tmp_path)
    want = logits(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32))
    assert relative_l2(logits(from_pretrained(tmp_path, dtype="float32", precision="f32")), want) < 1e-5
    edit_config(tmp_path, lambda saved: [part.pop("dtype", None) for part in (saved, saved["text_config"])])
    assert from_pretrained(tmp_path).dtype == torch.bfloat16


def test_keywords_change_the_config_or_are_refused(tmp_path):
    families.build("mixtral").save_pretrained(tmp_path)
    loaded = from_pretrained(
        tmp_path, use_cache=False, attn_implementation="eager", trust_remote_code=True, tp_plan=None
    )
    assert (loaded.config.use_cache, loaded.config._attn_implementation) == (False, "eager")
    for name in ("tp_plan", "subfolder"):
        with pytest.raises(moeq.UnsupportedError, match=name):
            from_pretrained(tmp_path, **{name: "auto"})


def test_a_model_compiles_to_one_graph():
    model = accelerate(families.build("qwen3_moe"))
    assert torch.equal(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model))


def test_a_model_that_shares_the_config_is_left_alone():
    model = families.build("mixtral")
    other = type(model)(model.config).eval()
    want = logits(other)
    accelerate(model)
    assert torch.equal(logits(other), want)


def test_the_id_for_another_ranks_expert_is_skipped():
    experts = families.build("mixtral").model.layers[0].mlp.experts
    x, ids, shares = torch.randn(5, 256), torch.randint(8, (5, 3)), torch.rand(5, 3)
    shares[:, 1] = 0
    want = experts(x, ids, shares)
    accelerate(torch.nn.Sequential(experts), precision="f32")
    experts._is_expert_parallel, ids[:, 1] = True, 8
    assert relative_l2(experts(x, ids, shares), want) < 1e-5


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda experts: None, {"format": "q4_k"}, "256.*choose another down_format"),
        (lambda experts: None, {"format": "iq2_xxs"}, "iq2_xxs"),
        (lambda experts: None, {"precision": "f8"}, "precision"),
        (lambda experts: setattr(experts, "act_fn", torch.nn.Mish()), {}, r"layers\.1.*activation that moeq lacks"),
        (lambda experts: setattr(experts, "has_post_expert_norm", True), {}, "norm after each expert"),
        (lambda experts: experts.to("meta"), {}, "is offloaded"),
        (lambda experts: experts.to(torch.float8_e4m3fn), {}, "from_pretrained"),
    ],
)
def test_a_refusal_changes_no_layer(spoil, arguments, message):
    model = families.build("mixtral")
    spoil(model.model.layers[1].mlp.experts)
    with pytest.raises(ValueError, match=message):
        accelerate(model, **arguments)
    assert len(expert_parameters(model)) == 4


def test_what_would_lose_weights_is_refused(tmp_path):
    model = families.build("mixtral")
    model.save_pretrained(tmp_path)
    for moved in (accelerate(model), from_pretrained(tmp_path)):
        for part in (moved, moved.model):
            with pytest.raises(moeq.UnsupportedError, match="missing from the saved files"):
                part.save_pretrained(tmp_path / "out")
        with pytest.raises(ValueError, match="already"):
            accelerate(moved)
    with pytest.raises(moeq.UnsupportedError, match="has no experts"):
        accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(FileNotFoundError):
        from_pretrained(tmp_path / "absent")

    tensors = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if k != "model.norm.weight"}, tmp_path / "model.safetensors")
    with pytest.raises(moeq.FileFormatError, match=r"model\.norm\.weight"):
        from_pretrained(tmp_path)


def test_a_config_with_a_byte_order_mark_and_crlf(tmp_path):
    model = families.build("mixtral")
    model.save_pretrained(tmp_path)
    for file in tmp_path.glob("*config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert relative_l2(logits(from_pretrained(tmp_path, precision="f32")), logits(model)) < 1e-5


@pytest.mark.skipif("MOEQ_TEST_HUB_MODEL" not in os.environ, reason="set MOEQ_TEST_HUB_MODEL to a trained model's name")
def test_a_trained_model_generates_the_tokens_of_plain_transformers():
    name = os.environ["MOEQ_TEST_HUB_MODEL"]
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )

    def greedy(model):
        return model.generate(**prompt, max_new_tokens=64, do_sample=False).tolist()

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    want = greedy(model)
    assert greedy(accelerate(model, precision="f32")) == want
    del model
    assert greedy(from_pretrained(name, "f32", dtype=torch.float32, precision="f32")) == want
