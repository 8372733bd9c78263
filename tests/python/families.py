"""A small random model of each family, built and saved by `transformers`."""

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
    "nemotron_h": (
        "nemotron_h",
        {**ROUTED, **GROUPS, "layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 160},
    ),
}


def build(name, **changes):
    """Every weight and bias of the experts is random, and large enough for clamps to bite."""
    model_type, settings = FAMILIES[name]
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **{**COMMON, **settings, **changes})
    auto = transformers.AutoModel if name == "qwen3_vl_moe" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, EXPERTS).argsort()[:, :TOP_K])
        elif key.endswith("bias") and "norm" not in key:
            tensor.normal_(0, 0.3)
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

    return {
        number: function(layer, block)
        for number, layer in enumerate(getattr(model, "model", model).layers)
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
