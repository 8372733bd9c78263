"""A small random model of each family, built and saved by `transformers`."""

import importlib
import json
import subprocess
import sys

import torch
import transformers

HIDDEN, INNER, EXPERTS, TOP_K, VOCABULARY = 256, 96, 8, 3, 64
COMMON = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "intermediate_size": INNER,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LOCAL = {"num_local_experts": EXPERTS}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": INNER}
QWEN_SHARED = {**QWEN, "shared_expert_intermediate_size": 160}
LINEAR_ATTENTION = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INNER, "routed_scaling_factor": 2.5}
LATENT_ATTENTION = {"kv_lora_rank": 32, "q_lora_rank": 32, "first_k_dense_replace": 1}
GLM5_ATTENTION = {"kv_lora_rank": 32, "q_lora_rank": 32, "index_n_heads": 2, "linear_num_heads": 2}
KIMI_ATTENTION = {"kv_lora_rank": 32, "linear_num_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
GROUPS = {"n_group": 4, "topk_group": 2}

# A test's name: the model_type, and its settings.
FAMILIES = {
    "mixtral": ("mixtral", LOCAL),
    "mixtral_gelu": ("mixtral", {**LOCAL, "hidden_act": "gelu"}),
    "qwen2_moe": ("qwen2_moe", QWEN_SHARED),
    "qwen3_moe": ("qwen3_moe", {**QWEN, "norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", {**QWEN_SHARED, **LINEAR_ATTENTION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN_SHARED, **LINEAR_ATTENTION}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", QWEN),
    "deepseek_v2": (
        "deepseek_v2",
        {**ROUTED, **LATENT_ATTENTION, **GROUPS, "topk_method": "group_limited_greedy", "n_shared_experts": 2},
    ),
    "deepseek_v2_lite": ("deepseek_v2", {**ROUTED, **LATENT_ATTENTION, "n_group": 1, "topk_group": 1}),
    "deepseek_v3": ("deepseek_v3", {**ROUTED, **LATENT_ATTENTION, **GROUPS}),
    "deepseek_v32": ("deepseek_v32", {**ROUTED, **LATENT_ATTENTION, **GROUPS, "index_n_heads": 2}),
    "deepseek_v4": (
        "deepseek_v4",
        {
            **ROUTED,
            "mlp_layer_types": ["hash_moe", "moe"],
            "swiglu_limit": 1.0,
            "num_key_value_heads": 1,
            "q_lora_rank": 32,
            "o_groups": 2,
            "o_lora_rank": 32,
            "index_n_heads": 2,
        },
    ),
    "kimi_k2": ("deepseek_v3", {**ROUTED, **LATENT_ATTENTION, "n_group": 1, "topk_group": 1}),
    "glm4_moe": ("glm4_moe", {**ROUTED, "first_k_dense_replace": 1}),
    "glm4_moe_lite": ("glm4_moe_lite", {**ROUTED, **LATENT_ATTENTION}),
    "gpt_oss": ("gpt_oss", LOCAL),
    "granitemoe": ("granitemoe", LOCAL),
    "granitemoeshared": ("granitemoeshared", {**LOCAL, "shared_intermediate_size": 160}),
    "olmoe": ("olmoe", {"num_experts": EXPERTS}),
    "llama4": ("llama4_text", {**LOCAL, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 64}),
    "minimax_m2": ("minimax_m2", LOCAL),
    "glm_moe_dsa": ("glm_moe_dsa", {**ROUTED, **LATENT_ATTENTION, "index_n_heads": 2}),
    "glm5_next": (
        "glm5_next_text",
        {**ROUTED, "swiglu_limit": 1.0, "mlp_layer_types": ["dense", "sparse"], **GLM5_ATTENTION},
    ),
    "glm4v_moe": ("glm4v_moe_text", {**ROUTED, "first_k_dense_replace": 1, "head_dim": 128}),
    "gemma4": (
        "gemma4_text",
        {**QWEN, "enable_moe_block": True, "top_k_experts": TOP_K, "hidden_size_per_layer_input": 0},
    ),
    "kimi_linear": ("kimi_linear", {**LOCAL, **GROUPS, **KIMI_ATTENTION, "moe_intermediate_size": INNER}),
    "minimax_m3": (
        "minimax_m3_vl_text",
        {
            **LOCAL,
            "shared_intermediate_size": 160,
            "dense_intermediate_size": 64,
            "swiglu_limit": 1.0,
            "mlp_layer_types": ["dense", "sparse"],
        },
    ),
    "mistral4": ("mistral4", {**ROUTED, **LATENT_ATTENTION, **GROUPS}),
    "mimo_v2_flash": ("mimo_v2_flash", {**ROUTED, **GROUPS, "num_key_value_heads": 1}),
    "laguna": ("laguna", {**QWEN_SHARED, "moe_routed_scaling_factor": 2.5}),
    "qwen3_omni_moe": ("qwen3_omni_moe_text", QWEN),
    "qwen4_exp": ("qwen4_exp_text", {**QWEN_SHARED, **LINEAR_ATTENTION, "layer_types": ["linear_attention"] * 2}),
    "qwen4_moe": ("qwen4_moe_text", {**QWEN_SHARED, **LINEAR_ATTENTION, "layer_types": ["linear_attention"] * 2}),
    "granitemoehybrid": (
        "granitemoehybrid",
        {**LOCAL, "shared_intermediate_size": 160, "layer_types": ["attention"] * 2},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {**QWEN, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    ),
    "step3p5": (
        "step3p5",
        {
            "n_routed_experts": EXPERTS,
            "moe_intermediate_size": INNER,
            "share_expert_dim": 160,
            "sliding_window": 4,
            "moe_router_scaling_factor": 3.0,
            "mlp_layer_types": ["dense", "sparse"],
            "swiglu_limits": [0, 0.5],
            "swiglu_limits_shared": [0, 1.0],
        },
    ),
    "ernie4_5_moe": ("ernie4_5_moe", {"moe_num_experts": EXPERTS, "moe_k": TOP_K, "moe_intermediate_size": INNER}),
    "hunyuan_v1_moe": ("hunyuan_v1_moe", {"num_experts": EXPERTS, "moe_topk": TOP_K, "head_dim": 128}),
    "hy_v3": ("hy_v3", QWEN),
    "phimoe": ("phimoe", {**LOCAL, "num_experts_per_tok": 2}),
    "nemotron_latent": (
        "nemotron_h",
        {
            **ROUTED,
            **GROUPS,
            "layers_block_type": ["attention", "moe"],
            "moe_shared_expert_intermediate_size": 160,
            "moe_latent_size": 64,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {**ROUTED, **GROUPS, "layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 160},
    ),
}


def class_for(config_class):
    """The one that generates text, or else the bare model."""
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    names = [name for name, one in vars(module).items() if getattr(one, "config_class", None) is config_class]
    ends = ("ForCausalLM", "ForConditionalGeneration", "Model")
    return next(
        getattr(module, name) for end in ends for name in names if name.endswith(end) and "PreTrained" not in name
    )


def build(name, **changes):
    """Every weight and bias of the experts is random, and large enough for clamps to bite."""
    model_type, settings = FAMILIES[name]
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **{**COMMON, **settings, **changes})
    model = class_for(type(config))(config).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, :TOP_K])
        elif key.endswith("bias") and "norm" not in key:
            tensor.normal_(0, 0.3)
        elif key.endswith(("router.scale", "per_expert_scale", "layernorm_2.weight")):
            tensor.uniform_(0.5, 4)
        elif tensor.ndim > 1 and tensor.is_floating_point():
            tensor.normal_(0, 0.25 if name == "gpt_oss" and "experts" in key else 0.06)
    return model


def moe_blocks(model):
    """{layer: its MoE block, as a function of x and token ids}"""

    def function(layer, block):
        def run(x, token_ids):
            y = block(x[None], token_ids[None]) if hasattr(block, "is_hash") else block(x[None])
            y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
            return y + layer.shared_mlp(x) if getattr(layer, "shared_mlp", None) else y

        return run

    def branch(layer):
        return lambda x, token_ids: layer.experts(layer.pre_feedforward_layernorm_2(x), *layer.router(x)[:0:-1])

    layers = getattr(model, "model", model).layers
    if hasattr(layers[0], "experts"):
        return {number: branch(layer) for number, layer in enumerate(layers)}
    return {
        number: function(layer, block)
        for number, layer in enumerate(layers)
        for block in layer.children()
        if hasattr(block, "experts")
    }


def save(name, model, folder):
    model.save_pretrained(folder, max_shard_size="1MB")
    if name == "kimi_k2":  # its release has DeepSeek-V3's code under another name
        edit_config(folder, lambda config: config.update(model_type="kimi_k2"))
    return folder


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


# The models have no tokenizer. One process converts them all, since it takes seconds to start.
CONVERT = """
import json, runpy, sys
source, commands = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [source, source + "/gguf-py"]
import conversion.base
make = conversion.base.TextModel.__init__
def without_vocabulary(self, *arguments, **keywords):
    make(self, *arguments, **keywords)
    self.set_vocab = lambda: None
conversion.base.TextModel.__init__ = without_vocabulary
for sys.argv[1:] in commands:
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert_to_gguf(llama_cpp_source, folders):
    """With llama.cpp's own converter. `folders` is by the names of FAMILIES, and each gets an m.gguf."""
    commands = []
    for name, folder in folders.items():
        # Keys that releases have and transformers does not save.
        released = {"rotary_dim": 64, "num_nextn_predict_layers": 0}
        if name.startswith(("deepseek_v3", "kimi", "glm", "nemotron")):
            released["scoring_func"] = "sigmoid"
        edit_config(folder, lambda config: config.update(released | config))  # noqa: B023
        flags = ["--no-mtp"] * (name in ("qwen3_next", "qwen3_5_moe"))
        commands.append([str(folder), "--outtype", "f32", "--outfile", str(folder / "m.gguf"), *flags])
    command = [sys.executable, "-c", CONVERT, llama_cpp_source, json.dumps(commands)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
