"""moeq.transformers, against plain transformers."""

import copy
import gc
import io
import json
import os
import re
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import families
import moeq
from families import FAMILIES, convert_to_gguf, edit_config
from models import relative_l2
from moeq.transformers import accelerate, from_pretrained
from quantized import QUANTIZERS
from releases import TOKENS, logits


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
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 16.0,
}
GGUF_CHANGES = {
    "qwen3_moe": {"head_dim": 64, "rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "granitemoe": {
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.2,
        "attention_multiplier": 0.02,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
    "gpt_oss": {"sliding_window": 4},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
}


@pytest.fixture(scope="module")
def gguf_folders(tmp_path_factory, llama_cpp_source):
    folders = {name: tmp_path_factory.mktemp(name) for name in GGUF_FAMILIES}
    for name, folder in folders.items():
        families.save(name, families.build(name, **GGUF_CHANGES.get(name, {})), folder)
    convert_to_gguf(llama_cpp_source, folders)
    return folders


@pytest.mark.parametrize("name", GGUF_FAMILIES)
def test_llama_cpps_conversion_keeps_the_logits(gguf_folders, name):
    folder = gguf_folders[name]
    want = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
    loaded = from_pretrained(folder / "m.gguf", config=folder, precision="f32")
    assert relative_l2(logits(loaded), want) < 1e-5
    assert relative_l2(logits(from_pretrained(folder, gguf_file="m.gguf", precision="f32")), want) < 1e-5


def test_a_gguf_file_with_the_wrong_config_is_refused(gguf_folders):
    with pytest.raises(ValueError, match="has no place"):
        from_pretrained(gguf_folders["qwen2_moe"] / "m.gguf", config=gguf_folders["qwen3_moe"])


def test_generation_keeps_its_tokens_and_its_settings(tmp_path):
    model = families.build("granitemoe")
    model.generation_config.max_new_tokens = 6
    model.save_pretrained(tmp_path)
    assert torch.equal(from_pretrained(tmp_path, precision="f32").generate(TOKENS), model.generate(TOKENS))


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "granitemoe"])
@pytest.mark.parametrize("padded", [False, True])
def test_long_contexts_use_moeqs_attention(tmp_path, monkeypatch, name, padded):
    model, calls = families.build(name), []
    model.save_pretrained(tmp_path)
    loaded, attend = (
        copy.deepcopy(from_pretrained(tmp_path, precision="f32", context=moeq.Context(threads=2))),
        moeq.Attention.__call__,
    )
    monkeypatch.setattr(moeq.Attention, "__call__", lambda *given, **more: calls.append(attend(*given, **more)))
    tokens, mask = torch.randint(3, families.VOCABULARY, (2, 520)), torch.ones(2, 520, dtype=torch.long)
    mask[0, :7] = not padded
    settings = {
        "attention_mask": mask,
        "min_new_tokens": 3,
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got, want = (torch.stack(one.generate(tokens, **settings).logits) for one in (loaded, model))
    assert relative_l2(got, want) < 1e-4 and len(calls) == 3 * 2 * 2


def test_continuous_batching_gets_an_attention_that_it_knows(tmp_path, monkeypatch):
    families.build("qwen3_moe").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path)
    monkeypatch.setattr(type(model), "init_continuous_batching", lambda self: self.config._attn_implementation)
    assert (model.config._attn_implementation, model.init_continuous_batching()) == ("moeq", "sdpa")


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


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4"])
def test_a_model_compiles_to_one_graph(name):
    model = accelerate(families.build(name))
    assert torch.equal(logits(torch.compile(model, backend="eager", fullgraph=True)), logits(model))


def test_a_model_that_shares_the_config_is_left_alone():
    model = families.build("mixtral")
    other = type(model)(model.config).eval()
    want = logits(other)
    accelerate(model)
    assert torch.equal(logits(other), want)


def test_an_activation_that_moeq_lacks_stays_with_pytorch(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger("transformers"), "propagate", True)
    model = families.build("mixtral", hidden_act="mish")
    want = logits(model)
    assert relative_l2(logits(accelerate(model, precision="f32")), want) < 1e-5
    assert "lacks the activation of MixtralExperts" in caplog.text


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


@pytest.mark.parametrize("format", [None, "q8_0"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4"])
@pytest.mark.parametrize("failure", [MemoryError, KeyboardInterrupt])
def test_a_failure_in_the_last_layer_leaves_the_model_as_it_was(monkeypatch, name, format, failure):
    model = families.build(name, num_hidden_layers=4).bfloat16()
    want, state = logits(model), {key: tensor.clone() for key, tensor in model.state_dict().items()}
    parameters, build = list(model.parameters()), moeq.torch.Experts.__init__
    turns = iter(range(sum(key.endswith("experts.down_proj") for key in state) - 1))

    def build_all_but_the_last(*arguments, **keywords):
        if next(turns, None) is None:
            raise failure
        build(*arguments, **keywords)

    monkeypatch.setattr(moeq.torch.Experts, "__init__", build_all_but_the_last)
    with pytest.raises(failure):
        accelerate(model, format)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert torch.equal(logits(model), want)


def test_a_last_layer_that_cannot_be_quantized_leaves_the_model_as_it_was():
    model = families.build("qwen3_moe")
    model.model.layers[1].mlp.experts.down_proj[3, 2, 1] = 1e30
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match="too large for q8_0"):
        accelerate(model, "q8_0")
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    accelerate(model)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4", "nemotron_h"])
def test_state_dict_has_the_experts(tmp_path, name):
    model = families.build(name)
    model.save_pretrained(tmp_path)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for moved in (accelerate(model), from_pretrained(tmp_path)):
        file = io.BytesIO()
        torch.save(moved.state_dict(), file)
        torch.testing.assert_close(dict(torch.load(io.BytesIO(file.getvalue()))), state, rtol=0, atol=0)
        moved.load_state_dict(state)
        moved.load_state_dict(moved.state_dict())
        with pytest.raises(RuntimeError, match="down_proj is in moeq"):
            moved.load_state_dict({key: tensor + key.endswith("down_proj") for key, tensor in state.items()})


def test_the_state_dict_of_quantized_experts_has_their_values():
    model, other = accelerate(families.build("qwen3_moe"), "q4_0", precision="f32"), families.build("qwen3_moe")
    other.load_state_dict(model.state_dict())
    assert relative_l2(logits(other), logits(model)) < 1e-5


@pytest.mark.parametrize("name", ["minimax_m2", "deepseek_v3", "glm4_moe", "nemotron_h"])
def test_a_selection_bias_stays_f32_in_a_bf16_model(tmp_path, name):
    sizes = {"num_local_experts" if name == "minimax_m2" else "n_routed_experts": 64, "num_experts_per_tok": 8}
    model = families.build(name, **sizes).bfloat16().float()
    for key, tensor in model.state_dict().items():
        if key.endswith("e_score_correction_bias"):
            tensor.normal_(8.5, 0.05)
    model.save_pretrained(tmp_path)
    x = torch.randn(1, 200, 256).bfloat16()

    def chosen(model, x):
        block, seen = next(block for block in model.modules() if hasattr(block, "experts")), []
        block.experts.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[1]))
        with torch.no_grad():
            block(x)
        return seen[0].sort().values

    loaded = from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert torch.equal(chosen(loaded, x), chosen(model, x.float()))
    assert loaded.dtype == torch.bfloat16 and logits(loaded).isfinite().all()


def test_minimaxs_rotary_dim_counts_and_a_transformers_that_ignores_it_is_refused(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    model = families.build("minimax_m2", head_dim=128, rope_parameters=rope)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, lambda saved: saved.update(rope_parameters=None, rope_theta=5e6, rotary_dim=64))
    edit_config(tmp_path, lambda saved: saved.pop("partial_rotary_factor", None))
    assert relative_l2(logits(from_pretrained(tmp_path, precision="f32")), logits(model)) < 1e-5
    code = "import transformers; transformers.__version__ = '5.17.1'; import moeq.transformers"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "needs transformers 5.18" in done.stderr


def test_what_would_lose_weights_is_refused(tmp_path):
    model = families.build("mixtral")
    model.save_pretrained(tmp_path)
    for moved in (accelerate(model), from_pretrained(tmp_path)):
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
