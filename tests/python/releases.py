"""Small Qwen3-MoE models, stored in each layout that moeq reads, with the weights that they stand for."""

import copy
import functools
import json
from dataclasses import dataclass

import torch
import transformers
from compressed_tensors.entrypoints.convert.converters.modelopt_nvfp4 import ModelOptNvfp4Converter
from safetensors.torch import save_file

import families
import moeq
from models import relative_l2
from moeq.transformers import from_pretrained
from quantized import QUANTIZERS, compress, scheme_of

X = torch.randn(20, 256, generator=torch.Generator().manual_seed(1))
TOKENS = torch.randint(3, families.VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1))


def logits(model):
    with torch.no_grad():
        return model(TOKENS, use_cache=False)[0].float()


def save(tensors, path):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


@dataclass
class Release:
    config: dict
    tensors: dict
    true: dict

    def copy(self):
        return Release(copy.deepcopy(self.config), dict(self.tensors), dict(self.true))

    def write(self, folder, shards=None):
        """`shards` gives each file's tensors."""
        folder.mkdir(exist_ok=True)
        for name, tensors in (shards or {"model.safetensors": self.tensors}).items():
            save(tensors, folder / name)
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def true_model(self):
        """By plain transformers, in float64."""
        config = transformers.Qwen3MoeConfig(
            **{k: v for k, v in self.config.items() if not k.startswith("quantization")}
        )
        return transformers.Qwen3MoeForCausalLM.from_pretrained(
            None, config=config, state_dict=dict(self.true), dtype=torch.float64, experts_implementation="eager"
        ).requires_grad_(False)


def make_release(quantization_config, quantize):
    """`quantize(name, matrix)` gives the tensors of each projection, and what they stand for."""
    model = families.build("qwen3_moe", moe_intermediate_size=128, num_experts_per_tok=2)
    weights = {}
    for name, tensor in model.state_dict().items():
        block, _, fused = name.partition(".experts.")
        parts = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.get(fused)
        if parts is None:
            weights[name] = tensor
        for part, bank in zip(parts, tensor.chunk(len(parts), 1), strict=True) if parts else ():
            weights |= {f"{block}.experts.{e}.{part}_proj.weight": matrix.clone() for e, matrix in enumerate(bank)}
    release = Release(json.loads(model.config.to_json_string()) | {"quantization_config": quantization_config}, {}, {})
    for name, tensor in weights.items():
        parts, release.true[name] = quantize(name, tensor) if name.endswith("_proj.weight") else (None, tensor)
        release.tensors |= {name: tensor} if parts is None else {name[:-6] + key: part for key, part in parts.items()}
    return release


def assert_true(folder, release, whole=True):
    """Each layer by `Checkpoint`, and the whole by `from_pretrained`."""
    true, checkpoint = release.true_model(), moeq.Checkpoint(folder)
    assert checkpoint.moe_layers == [0, 1]
    for number, layer in enumerate(true.model.layers):
        assert relative_l2(checkpoint.layer(number, precision="f32")(X), layer.mlp(X[None].double())[0]) < 1e-4
    if whole:
        assert relative_l2(logits(from_pretrained(folder, dtype="float32", precision="f32")), logits(true)) < 1e-4


def described(*schemes):
    groups = {f"group_{number}": scheme.model_dump(mode="json") for number, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def modelopt_nvfp4(weight):
    parts, values = QUANTIZERS["nvfp4"][2](weight)
    own = {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"], "input_scale": torch.rand(())}
    own["weight_scale_2"] = 1 / parts["weight_global_scale"][0]
    back = ModelOptNvfp4Converter(targets=["m"]).process({f"m.{key}": part for key, part in own.items()})
    assert torch.allclose(back["m.weight_global_scale"], parts["weight_global_scale"])
    return own, values


def _by_scheme(scheme):
    return described(scheme), lambda weight: compress(scheme, *weight.shape, weight)


def _reordered_gptq(weight):
    parts, values = QUANTIZERS["gptq"][2](weight)
    groups = torch.randperm(weight.shape[1]) // 32
    scales = parts["scales"].T.float()
    return parts | {"g_idx": groups.int()}, values / scales.repeat_interleave(32, 1) * scales[:, groups]


LAYOUTS = {
    "bf16": (None, lambda weight: ({"weight": weight.bfloat16()}, weight.bfloat16())),
    **{name: (config, quantize) for name, (config, _, quantize) in QUANTIZERS.items()},
    "fp8_tensor": _by_scheme(scheme_of("FP8")),
    "int4": _by_scheme(scheme_of("W4A16", group_size=32)),
    "w8a16": _by_scheme(scheme_of("W8A16", strategy="group", group_size=32)),
    "int4_asymmetric": _by_scheme(scheme_of("W4A16_ASYM", group_size=32)),
    "gptq_reordered": (QUANTIZERS["gptq"][0] | {"desc_act": True, "sym": True}, _reordered_gptq),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_nvfp4),
}


@functools.cache
def _release_of(layout):
    config, quantize = LAYOUTS[layout]
    return make_release(config, lambda name, weight: quantize(weight))


def release_of(layout):
    return _release_of(layout).copy()
