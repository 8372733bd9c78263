"""Each family as mlx-lm quantizes, names and saves it, against mlx-lm's own forward pass."""

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_map_with_path
from mlx_lm import utils
from safetensors.torch import load_file, save_file

import moeq
from families import COMMON, EXPERTS, FAMILIES, HIDDEN, TOP_K
from models import relative_l2
from moeq.transformers import from_pretrained

mx.disable_compile()  # which would call a C++ compiler
X = np.random.default_rng(1).normal(size=(12, HIDDEN)).astype(np.float32)
INNER = 128  # mlx-lm quantizes some modules in groups of 64, whatever it is asked

# mlx-lm wants keys that releases have and transformers does not save.
RELEASED = {"rope_theta": 1e4, "rope_scaling": None, "partial_rotary_factor": 0.5, "head_dim": 128}
SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
KIMI = {
    "num_experts": EXPERTS,
    "model_max_length": 64,
    "linear_attn_config": {"kda_layers": [1], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4},
}
K3 = {
    "hidden_act": "situ",
    "activation_situ_beta": 2.0,
    "activation_situ_linear_beta": 1.5,
    "routed_expert_hidden_size": 64,
    "latent_moe_use_norm": True,
}
MIMO = {
    **SIGMOID,
    "hybrid_layer_pattern": [0, 1],
    "moe_layer_freq": [0, 1],
    "n_shared_experts": None,
    "layernorm_epsilon": 1e-5,
    **dict.fromkeys(["add_swa_attention_sink_bias", "add_full_attention_sink_bias"], False),
    **dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads", "sliding_window_size"], 2),
    **dict.fromkeys(["swa_head_dim", "swa_v_head_dim", "swa_rope_theta"], 64),
}
STEP = {"num_attention_groups": 2, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K, "moe_layers_enum": "1"}
YARN = {"type": "yarn", "factor": 1.0}

# A test's name: its row of FAMILIES, the model_type that wraps it or None, and more keys.
CASES = {
    **{
        name: (name, None, {})
        for name in (
            *("mixtral", "olmoe", "qwen2_moe", "qwen3_next", "deepseek_v3", "deepseek_v32", "glm4_moe"),
            *("glm4_moe_lite", "gpt_oss", "granitemoe", "gemma4", "mistral4", "laguna", "lfm2_moe"),
            *("nemotron_h", "nemotron_latent"),
        )
    },
    "qwen3_moe": ("qwen3_moe", None, {"num_experts": EXPERTS}),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe", {}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        "qwen3_vl_moe",
        {"num_experts": EXPERTS, "norm_topk_prob": True, "tie_word_embeddings": False},
    ),
    "deepseek_v2": ("deepseek_v2", None, {"rope_scaling": YARN}),
    "deepseek_v41": (
        "deepseek_v4",
        "deepseek_v41",
        {"model_type": "deepseek_v41_text", "mlp_layer_types": ["moe"] * 2, "compress_ratios": [0, 0]},
    ),
    "glm_moe_dsa": ("glm_moe_dsa", None, {**SIGMOID, "moe_layer_freq": 1}),
    "granitemoehybrid": ("granitemoehybrid", None, {"layer_types": ["attention"] * 2}),
    "kimi_linear": ("kimi_linear", None, KIMI),
    "kimi_k3": ("kimi_linear", "kimi_k3", KIMI | K3),
    "laguna_softplus": ("laguna", None, {"moe_router_score_func": "sqrtsoftplus"}),
    "llama4": ("llama4", "llama4", {"num_experts_per_tok": 1}),
    "mimo_v2_flash": ("mimo_v2_flash", None, MIMO),
    "minimax_m2": ("minimax_m2", None, {"rotary_dim": 64, "shared_intermediate_size": 0}),
    "minimax_m3": ("minimax_m3", "minimax_m3_vl", {}),
    "step3p5": ("step3p5", None, STEP),
}


def config_of(family, wrapper, keys):
    model_type, settings = FAMILIES[family]
    sizes = {key: INNER for key in COMMON | settings if key.endswith(("intermediate_size", "expert_dim"))}
    config = RELEASED | transformers.AutoConfig.for_model(model_type, **COMMON | settings | sizes).to_dict() | keys
    return {"model_type": wrapper, "text_config": config} if wrapper else config


def convert(config, folder):
    """A random model, saved as `mlx_lm.convert` does."""
    model_class, arguments = utils._get_classes(config)
    model, rng = model_class(arguments.from_dict(config)), np.random.default_rng(2)

    def draw(name, tensor):
        spread = 0.06 if tensor.ndim > 1 else 0.3
        return mx.array(rng.normal(tensor.ndim == 1 and "bias" not in name, spread, tensor.shape), mx.float32)

    model.update(tree_map_with_path(draw, model.parameters()))
    model, config = utils.quantize_model(model, config, 32, 4)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    return model


def last_block(model):
    """Its output for X."""
    layer, x = model.layers[-1], mx.array(X[None])
    if "router" in layer:  # Gemma 4
        return np.array(layer.experts(layer.pre_feedforward_layernorm_2(x), *layer.router(x))[0])
    block = next(layer[name] for name in ("mlp", "block_sparse_moe", "feed_forward", "mixer") if name in layer)
    return np.array((block(x) + (layer.shared_mlp(x) if "shared_mlp" in layer else 0))[0])


def assert_matches(folder, model):
    assert relative_l2(moeq.Checkpoint(folder).layer(1, precision="f32")(X), last_block(model)) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_a_layer_matches(tmp_path, name):
    assert_matches(tmp_path, convert(config_of(*CASES[name]), tmp_path))


@pytest.mark.parametrize("name", ["mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss"])
def test_from_pretrained_has_the_same_logits(tmp_path, name):
    config = config_of(*CASES[name])
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config["rope_theta"]}
    model, ids = convert(config, tmp_path), [[3, 9, 27, 17, 51, 25]]
    with torch.no_grad():
        logits = from_pretrained(tmp_path, dtype="float32", precision="f32")(torch.tensor(ids)).logits
    assert relative_l2(logits.numpy(), np.array(model(mx.array(ids)))) < 1e-3


def test_poolsides_own_release_names_the_router_otherwise(tmp_path):
    model = convert(config_of(*CASES["laguna"]), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name.replace("gate.proj", "gate"): one.clone() for name, one in tensors.items()}, tmp_path / "renamed")
    (tmp_path / "renamed").replace(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_matches(tmp_path, model)


def test_ernie_loses_the_bias_of_its_router_and_opens_for_its_experts_only(tmp_path):
    model = convert(config_of("ernie4_5_moe", None, {}), tmp_path)
    with pytest.raises(moeq.FileFormatError, match="e_score_correction_bias"):
        moeq.Checkpoint(tmp_path).layer(1)
    ids, experts = (
        np.ones((len(X), 1), np.int32),
        moeq.Checkpoint(tmp_path, experts_only=True).experts(1, precision="f32"),
    )
    want = np.array(model.layers[1].mlp.switch_mlp(mx.array(X), mx.array(ids)))[:, 0]
    assert relative_l2(experts(X, ids, np.ones(ids.shape, np.float32)), want) < 1e-4
