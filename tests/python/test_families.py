"""Each family's MoE block, against `transformers`: from its folder, and from GGUF."""

import functools
import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import families
import models
import moeq
from families import EXPERTS, FAMILIES, HIDDEN, TOP_K, VOCABULARY, edit_config
from models import experts_output, relative_l2

X = np.random.default_rng(1).normal(size=(40, HIDDEN)).astype(np.float32)
TOKEN_IDS = np.random.default_rng(2).integers(0, VOCABULARY, len(X))
build = functools.cache(families.build)


def assert_matches(path, model, **options):
    blocks = families.moe_blocks(model)
    checkpoint = moeq.Checkpoint(path)
    assert checkpoint.moe_layers == list(blocks)
    for number, block in blocks.items():
        want = block(torch.from_numpy(X), torch.from_numpy(TOKEN_IDS)).numpy()
        layer = checkpoint.layer(number, precision="f32", **options)
        assert relative_l2(layer(X, token_ids=TOKEN_IDS), want) < 1e-5
        assert relative_l2(layer(X[:1], token_ids=TOKEN_IDS[:1]), want[:1]) < 1e-5


def save(name, folder):
    return families.save(name, build(name), folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder_matches_transformers(tmp_path, cli, name):
    save(name, tmp_path)
    for repack in (True, False):
        assert_matches(tmp_path, build(name), repack=repack)
    assert " 0 failed" in cli("verify", tmp_path, "--isa", moeq.isas()[0]).stdout


@pytest.mark.parametrize("name", FAMILIES)
def test_a_folder_with_the_names_that_transformers_uses_in_memory(tmp_path, name):
    build(name).save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, build(name))


# The architecture, and the keys that llama.cpp's converter adds for it.
V3_KEYS = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
GROUP_KEYS = {"expert_group_count": 4, "expert_group_used_count": 2}
IN_GGUF = {
    "mixtral": ("llama", {}),
    "qwen2_moe": ("qwen2moe", {}),
    "qwen3_moe": ("qwen3moe", {}),
    "qwen3_next": ("qwen3next", {}),
    "qwen3_5_moe": ("qwen35moe", {}),
    "qwen3_vl_moe": ("qwen3vlmoe", {}),
    "deepseek_v2": ("deepseek2", {"expert_weights_scale": 2.5, **GROUP_KEYS}),
    "deepseek_v2_lite": ("deepseek2", {"expert_weights_scale": 2.5}),
    "deepseek_v3": ("deepseek2", {**V3_KEYS, **GROUP_KEYS}),
    "deepseek_v32": ("deepseek32", {**V3_KEYS, **GROUP_KEYS}),
    "deepseek_v4": (
        "deepseek4",
        {**V3_KEYS, "expert_gating_func": 4, "hash_layer_count": 1, "swiglu_clamp_exp": [1.0, 1.0]},
    ),
    "kimi_k2": ("deepseek2", V3_KEYS),
    "glm4_moe": ("glm4moe", {"expert_weights_norm": True, "expert_weights_scale": 2.5}),
    "glm4_moe_lite": ("deepseek2", {"expert_weights_norm": True, "expert_weights_scale": 2.5, "block_count": 47}),
    "gpt_oss": ("gpt-oss", {}),
    "granitemoe": ("granitemoe", {}),
    "granitemoeshared": ("granitemoe", {}),
    "olmoe": ("olmoe", {}),
    "llama4": ("llama4", {}),
    "minimax_m2": ("minimax-m2", {"expert_gating_func": 2}),
    "glm_moe_dsa": ("glm-dsa", V3_KEYS),
    "glm5_next": ("glm5-next", {**V3_KEYS, "swiglu_clamp_exp": [1.0, 1.0]}),
    "glm4v_moe": ("glm4moe", V3_KEYS),
    "gemma4": ("gemma4", {"attention.layer_norm_rms_epsilon": 1e-6}),
    "kimi_linear": ("kimi-linear", {"expert_gating_func": 2, "expert_weights_scale": 2.446, **GROUP_KEYS}),
    "minimax_m3": (
        "minimax-m3",
        {**V3_KEYS, "expert_weights_scale": 2.0, "swiglu_clamp_exp": 1.0, "swiglu_clamp_shexp": 1.0},
    ),
    "mistral4": ("mistral4", {"expert_weights_norm": True, "expert_weights_scale": 2.5, **GROUP_KEYS}),
    "mimo_v2_flash": ("mimo2", {"expert_weights_scale": 2.5, **GROUP_KEYS}),
    "laguna": ("laguna", V3_KEYS),
    "qwen4_exp": ("qwen4exp", {}),
    "granitemoehybrid": ("granitehybrid", {}),
    "lfm2_moe": ("lfm2moe", {"expert_gating_func": 2}),
    "step3p5": (
        "step35",
        {**V3_KEYS, "expert_weights_scale": 3.0, "swiglu_clamp_exp": [0.0, 0.5], "swiglu_clamp_shexp": [0.0, 1.0]},
    ),
    "ernie4_5_moe": ("ernie4_5-moe", {}),
    "hunyuan_v1_moe": ("hunyuan-moe", {}),
    "hy_v3": ("hy_v3", {**V3_KEYS, "expert_weights_scale": 2.826}),
    "phimoe": ("phimoe", {"expert_used_count": 2}),
    "nemotron_latent": ("nemotron_h_moe", {**V3_KEYS, **GROUP_KEYS, "moe_latent_size": 64}),
    "nemotron_h": ("nemotron_h_moe", {"expert_weights_norm": True, "expert_weights_scale": 2.5, **GROUP_KEYS}),
}
GGUF_NAMES = {
    "gate.weight": "ffn_gate_inp.weight",
    "router.weight": "ffn_gate_inp.weight",
    "router.bias": "ffn_gate_inp.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "gate.wg.weight": "ffn_gate_inp.weight",
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
    "expert_bias": "exp_probs_b.bias",
    "gate.moe_statics.e_score_correction_bias": "exp_probs_b.bias",
    "fc1_latent_proj.weight": "ffn_latent_down.weight",
    "fc2_latent_proj.weight": "ffn_latent_up.weight",
    "gate.tid2eid": "ffn_gate_tid2eid.weight",
    "shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
    "input_linear.weight": "ffn_gate_up_shexp.weight",
    "output_linear.weight": "ffn_down_shexp.weight",
    **{f"experts.{p}_proj": f"ffn_{p}_exps.weight" for p in ("gate_up", "up", "down")},
    **{f"experts.{p}_proj_bias": f"ffn_{p}_exps.bias" for p in ("gate_up", "down")},
    **{
        f"shared_{s}.{p}_proj.weight": f"ffn_{p}_shexp.weight"
        for p in ("gate_up", "gate", "up", "down")
        for s in ("expert", "experts", "mlp")
    },
}


def start_gguf(path, architecture, keys):
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"block_count": 2, "embedding_length": HIDDEN, "expert_count": EXPERTS, "expert_used_count": TOP_K}
    adders = {int: writer.add_uint32, bool: writer.add_bool, float: writer.add_float32, list: writer.add_array}
    for key, value in {**sizes, **keys}.items():
        adders[type(value)](f"{architecture}.{key}", value)
    return writer


def write_gguf(name, path, more_keys=None, more_tensors=(), architecture=None):
    writer = start_gguf(path, architecture or IN_GGUF[name][0], IN_GGUF[name][1] | (more_keys or {}))
    for number, layer in enumerate(getattr(build(name), "model", build(name)).layers):
        parts = [part for key, part in layer.named_children() if hasattr(part, "experts") or key == "shared_mlp"]
        items = [item for part in parts for item in part.state_dict().items()]
        if name == "gemma4":
            items = [item for item in layer.state_dict().items() if item[0] in GGUF_NAMES]
        for key, tensor in items:
            array = tensor.numpy().astype(np.int32 if "tid2eid" in key else np.float32)
            array = array.swapaxes(1, 2) if array.ndim == 3 and name in ("gpt_oss", "llama4") else array
            pieces = {GGUF_NAMES[key]: array}
            if "gate_up" in GGUF_NAMES[key] and name != "qwen3_5_moe":
                halves = (array[:, 0::2], array[:, 1::2]) if name == "gpt_oss" else np.split(array, 2, -2)
                pieces = {
                    GGUF_NAMES[key].replace("gate_up", p): half for p, half in zip(("gate", "up"), halves, strict=True)
                }
            for spelled, piece in pieces.items():
                writer.add_tensor(f"blk.{number}.{spelled}", np.ascontiguousarray(piece))
    for spelled in more_tensors:
        writer.add_tensor(spelled, np.zeros((1, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_file_matches_transformers(tmp_path, name):
    assert_matches(write_gguf(name, tmp_path / "m.gguf"), build(name))


def test_a_prediction_block_of_deepseek_v4_counts_only_if_it_is_there(tmp_path):
    keys = {"nextn_predict_layers": 1}
    assert moeq.Checkpoint(write_gguf("deepseek_v4", tmp_path / "a.gguf", keys)).moe_layers == [0, 1]
    path = write_gguf("deepseek_v4", tmp_path / "b.gguf", keys, ["blk.1.nextn.eh_proj.weight"])
    assert moeq.Checkpoint(path).moe_layers == [0]


def test_kimi_k3s_latent_experts_have_a_norm_and_soft_limits(tmp_path, cli):
    """transformers lacks the model, so this follows the graph of llama.cpp. test_mlx_lm.py runs that of mlx-lm."""
    linear = families.build("kimi_linear")
    block, width = linear.model.layers[1].mlp, 64
    gate, up = torch.randn(2, EXPERTS, 96, width) / 2
    down, norm = torch.randn(EXPERTS, width, 96) / 10, torch.rand(width) + 0.5
    into, out_of = torch.randn(width, HIDDEN) / 16, torch.randn(HIDDEN, width) / 8
    shared = {part: getattr(block.shared_experts, f"{part}_proj").weight for part in ("gate", "up", "down")}

    def situ(gate, up):
        return 4 * np.tanh(gate / 4) / (1 + np.exp(-gate)) * 2 * np.tanh(up / 2)

    _, shares, ids = block.gate(torch.from_numpy(X))
    sums = experts_output(gate.numpy(), up.numpy(), down.numpy(), X @ into.numpy().T, ids.numpy(), shares.numpy(), situ)
    want = sums / np.sqrt(np.mean(sums**2, -1, keepdims=True) + 1e-5) * norm.numpy() @ out_of.numpy().T
    want += situ(X @ shared["gate"].numpy().T, X @ shared["up"].numpy().T) @ shared["down"].numpy().T

    named = {
        "gate.weight": ("ffn_gate_inp.weight", block.gate.weight),
        "gate.e_score_correction_bias": ("exp_probs_b.bias", block.gate.e_score_correction_bias),
        "routed_expert_down_proj.weight": ("ffn_routed_down.weight", into),
        "routed_expert_up_proj.weight": ("ffn_routed_up.weight", out_of),
        "routed_expert_norm.weight": ("ffn_routed_norm.weight", norm),
        **{f"shared_experts.{part}_proj.weight": (f"ffn_{part}_shexp.weight", one) for part, one in shared.items()},
    }
    banks = {("w1", "gate"): gate, ("w3", "up"): up, ("w2", "down"): down}
    tensors = {name: tensor for name, (_, tensor) in named.items()}
    tensors |= {f"experts.{e}.{name}.weight": bank[e] for (name, _), bank in banks.items() for e in range(EXPERTS)}
    save_file(
        {f"language_model.model.layers.1.block_sparse_moe.{k}": v.clone() for k, v in tensors.items()},
        tmp_path / "model.safetensors",
    )
    text = {
        "model_type": "kimi_linear",
        "hidden_size": HIDDEN,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_experts": EXPERTS,
        "num_experts_per_token": TOP_K,
        "num_expert_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.446,
        "rms_norm_eps": 1e-5,
        "hidden_act": "situ",
        "activation_situ_beta": 4,
        "activation_situ_linear_beta": 2,
        "routed_expert_hidden_size": width,
        "latent_moe_use_norm": True,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))

    keys = {
        **V3_KEYS,
        **GROUP_KEYS,
        "expert_weights_scale": 2.446,
        "expert_latent_length": width,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "activation.situ_beta": 4.0,
        "activation.situ_linear_beta": 2.0,
    }
    writer = start_gguf(tmp_path / "m.gguf", "kimi-k3", keys)
    for name, tensor in (*named.values(), *((f"ffn_{part}_exps.weight", bank) for (_, part), bank in banks.items())):
        writer.add_tensor(f"blk.1.{name}", tensor.numpy())
    for path in (tmp_path, models.write_gguf(tmp_path / "m.gguf", writer, {})):
        layer = moeq.Checkpoint(path).layer(1, precision="f32")
        assert (layer.hidden_size, layer.experts.hidden_size) == (HIDDEN, width)
        assert relative_l2(layer(X), want) < 1e-5
        assert " 0 failed" in cli("verify", path).stdout


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("deepseek_v4", "deepseek_v41_text"), ("deepseek_v4", "deepseek_ref"), ("deepseek_v3", "deepseek_v3")],
)
def test_deepseeks_own_names(tmp_path, name, model_type):
    build(name).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for old, new in {
        "model.": "",
        ".mlp.": ".ffn.",
        "e_score_correction_": "",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
    }.items():
        tensors = {key.replace(old, new): tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors | {"layers.1.ffn.gate.bias_vl": torch.ones(EXPERTS)}, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda config: config.update(model_type=model_type))
    assert_matches(tmp_path, build(name))


@pytest.mark.parametrize("in_gguf", [False, True])
def test_the_experts_of_an_unknown_family_open_alone(tmp_path, in_gguf):
    if in_gguf:
        path = write_gguf("qwen2_moe", tmp_path / "m.gguf", architecture="new")
    else:
        path = save("qwen2_moe", tmp_path)
        (path / "config.json").write_text('{"model_type": "new"}')
    with pytest.raises(moeq.UnsupportedError, match=r"'new' is not one of .* experts only"):
        moeq.Checkpoint(path)
    checkpoint = moeq.Checkpoint(path, experts_only=True)
    assert (checkpoint.architecture, checkpoint.moe_layers, checkpoint.weights(1).router) == ("new", [0, 1], None)
    with pytest.raises(moeq.UnsupportedError, match="pass activation="):
        checkpoint.experts(1)
    with pytest.raises(ValueError, match="for its experts only"):
        checkpoint.layer(1)
    ids, shares = torch.rand(len(X), EXPERTS).argsort()[:, :TOP_K], torch.rand(len(X), TOP_K)
    want = build("qwen2_moe").model.layers[1].mlp.experts(torch.from_numpy(X), ids, shares)
    assert relative_l2(checkpoint.experts(1, activation="silu", precision="f32")(X, ids, shares), want) < 1e-5


# The converter takes neither a bare text model nor these as transformers saves them.
NOT_CONVERTED = {"qwen3_vl_moe", "deepseek_v4", "glm5_next", "glm4v_moe", "gemma4", "kimi_linear", "minimax_m3"}
NOT_CONVERTED |= {"mistral4", "mimo_v2_flash", "qwen4_exp", "step3p5", "hunyuan_v1_moe", "phimoe"}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, llama_cpp_source):
    folders = {name: save(name, tmp_path_factory.mktemp(name)) for name in IN_GGUF.keys() - NOT_CONVERTED}
    families.convert_to_gguf(llama_cpp_source, folders)
    return folders


@pytest.mark.parametrize("name", sorted(IN_GGUF.keys() - NOT_CONVERTED))
def test_llama_cpps_conversion_matches_transformers(converted, name):
    assert_matches(converted[name] / "m.gguf", build(name))


def test_routing_by_token_id(tmp_path, cli):
    checkpoint = moeq.Checkpoint(save("deepseek_v4", tmp_path))
    hashed, scored = checkpoint.layer(0), checkpoint.layer(1)
    assert (hashed.vocabulary, scored.vocabulary) == (VOCABULARY, 0)
    table = build("deepseek_v4").model.layers[0].mlp.gate.tid2eid.numpy()
    assert np.array_equal(hashed.route(X, token_ids=TOKEN_IDS)[0], table[TOKEN_IDS])
    with pytest.raises(ValueError, match="needs token_ids"):
        hashed(X)
    with pytest.raises(ValueError, match=rf"token_ids\[1\] is {VOCABULARY}"):
        hashed(X[:2], token_ids=[0, VOCABULARY])

    np.save(tmp_path / "x.npy", X[:3])
    run = ["run", tmp_path, "--layer", 0, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    assert "--token-ids has 0 numbers" in cli(*run, status=2).stderr
    cli(*run, "--token-ids", "5,6,7")
    assert np.array_equal(np.load(tmp_path / "y.npy"), hashed(X[:3], token_ids=[5, 6, 7]))
    assert "deepseek_v4" in cli("bench", tmp_path, "--tokens", 2, "--seconds", 0).stdout


def test_a_shared_expert_in_place_and_over_several_chunks(tmp_path):
    checkpoint = moeq.Checkpoint(save("qwen2_moe", tmp_path))
    layer = checkpoint.layer(0, batch_invariant=True)
    assert checkpoint.weights(0).shared_up.shape == (160, HIDDEN) and "shared down" in layer.explain(1)
    x = np.tile(X, (60, 1)).astype(np.float16)
    want = np.tile(layer(x[: len(X)]), (60, 1))
    assert np.array_equal(layer(x, out=x), want)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mixtral", {"model_type": "new\x1b[2Jmoe"}, r"model_type 'new\\x1b\[2Jmoe' is not one of mixtral"),
        ("mixtral", {"hidden_act": "mish"}, "hidden_act 'mish' is not one of"),
        ("mixtral", {"num_local_experts": 7}, r"gate.weight' has shape \[8, 256\], and must have \[7, 256\]"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("mixtral", {"hidden_size": "256"}, "hidden_size must be an integer"),
        ("mixtral", {"model_type": "olmoe"}, "has no expert tensors|has no tensor"),
        ("deepseek_v3", {"routed_scaling_factor": None}, "has no routed_scaling_factor"),
        ("deepseek_v3", {"n_group": 3}, "groups is 3"),
        (
            "deepseek_v3",
            {"model_type": "deepseek_v2", "norm_topk_prob": False},
            "correction_bias' is part of the layer",
        ),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ("deepseek_v2", {"norm_topk_prob": True}, "read differently"),
        ("granitemoe", {"shared_intermediate_size": 64}, "has no tensor .*shared_mlp"),
    ],
)
def test_routing_is_never_guessed(tmp_path, name, change, message):
    edit_config(save(name, tmp_path), lambda config: config.update(change))
    with pytest.raises(ValueError, match=message):
        moeq.Checkpoint(tmp_path).layer(1)
