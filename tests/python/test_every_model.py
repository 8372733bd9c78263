"""Every MoE model of the installed transformers is right in moeq, or is refused by name."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

import families
import moeq
from models import relative_l2
from moeq.transformers import accelerate, from_pretrained
from releases import TOKENS

HAS_EXPERTS = re.compile(r"^class \w*(Experts|CDMoE|NaiveMoe)\(|^@use_experts_implementation", re.MULTILINE)
PACKAGES = sorted(
    file.parent.name
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if HAS_EXPERTS.search(file.read_text())
)
# Their experts do not go through transformers' hook.
REFUSED = {"dbrx", "doge", "jetmoe", "nllb_moe", "switch_transformers", "vitpose_backbone"}

# A config takes those that it has.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model"], 64),
    **dict.fromkeys(
        ["num_hidden_layers", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 4
    ),
    **dict.fromkeys(
        ["num_attention_heads", "num_key_value_heads", "n_heads", "num_heads", "index_n_heads", "linear_num_heads"], 2
    ),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "o_groups"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 8),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
    **dict.fromkeys(
        ["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size", "share_expert_dim"],
        96,
    ),
    **dict.fromkeys(
        ["shared_expert_intermediate_size", "shared_intermediate_size", "dense_intermediate_size", "moe_hidden_size"],
        32,
    ),
    **dict.fromkeys(
        ["kv_lora_rank", "q_lora_rank", "o_lora_rank", "intermediate_size_mlp", "moe_shared_expert_intermediate_size"],
        32,
    ),
    **{"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "enable_moe_block": True},
}
# What some need besides.
OWN = {
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"layer_types": ["indexed_attention"] * 4, "shared_experts_intermediate_size": 32},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [96, 32], "head_dim": 128},
    "gemma4": {"vocab_size_per_layer_input": 64},
    "glm4v_moe": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 32},
    "inkling2": {"unpadded_vocab_size": 64},
    "inkling2_loop": {"unpadded_vocab_size": 64},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp": {"layer_types": ["linear_attention"] * 4},
    "step3p7": {"sliding_window": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def config_class_of(package):
    types = [name for name in CONFIG_MAPPING_NAMES if model_type_to_module_name(name) == package]
    chosen = OWN.get(package, {}).get("model_type") or min(
        types, key=lambda name: (not name.endswith("_text"), len(name))
    )
    return transformers.CONFIG_MAPPING[chosen]


def build(package):
    config_class = config_class_of(package)
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {key: value for key, value in SMALL.items() if key in fields} | OWN.get(package, {})
    settings.pop("model_type", None)
    torch.manual_seed(1)
    model_class, config = families.class_for(config_class), config_class(**settings)
    with torch.device("meta"):
        assert model_class(config).num_parameters() < 30e6
    model = model_class(config).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1 or name.endswith("bias"):
            tensor.normal_(0, 0.5 if ".experts." in name else 0.1)
    return model


def outputs(model):
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False)[0]


def test_nine_in_ten_are_served():
    assert len(REFUSED) <= len(PACKAGES) / 10 and set(PACKAGES) >= REFUSED


@pytest.mark.parametrize("package", sorted(REFUSED))
def test_it_is_refused_by_name(package):
    config_class = config_class_of(package)
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    with torch.device("meta"):
        model = (families.class_for(config_class) if package != "vitpose_backbone" else module.VitPoseBackbone)(
            config_class(**OWN.get(package, {}))
        )
    with pytest.raises(moeq.UnsupportedError, match=f"{type(model).__name__} has no experts that use"):
        accelerate(model)


@pytest.mark.parametrize("package", sorted(set(PACKAGES) - REFUSED))
def test_it_keeps_its_logits_when_accelerated_loaded_and_saved(tmp_path, monkeypatch, package):
    model = build(package)
    want = outputs(model)
    model.save_pretrained(tmp_path)
    for moved in (accelerate(model, precision="f32"), from_pretrained(tmp_path, precision="f32")):
        assert not any(
            re.search(r"experts\.(gate_up|up|down)_proj$", name) and tensor.ndim == 3 and "shared" not in name
            for name, tensor in moved.named_parameters()
        )
        assert relative_l2(outputs(moved), want) < 1e-4
    if moved.config._attn_implementation == "moeq":
        monkeypatch.setitem(moeq.transformers._attention._LEAST_CELLS, torch.float32, 1)
        assert relative_l2(outputs(moved), want) < 1e-4
    quantized = from_pretrained(tmp_path, "q8_0")
    assert relative_l2(outputs(quantized), want) > 1e-6
    quantized.save_pretrained(tmp_path)
    assert torch.equal(outputs(from_pretrained(tmp_path)), outputs(quantized))
