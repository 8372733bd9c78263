"""Matrices as releases store them, written by the libraries that define the formats."""

import importlib
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
import torch
from compressed_tensors import compressors, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.finegrained_fp8 import Fp8Dequantize


def transformers_decodes(codes, scales):
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


@contextmanager
def _parts_of(package, left_out):
    """A quantizer is installed without what it needs for quantizing and logging, so those modules are stand-ins."""
    folder = Path(sys.prefix, "quantizers")
    if not (folder / package).exists():
        pytest.skip(f"needs the {package} that `make venv` installs")
    for name in left_out:
        path = [str(folder.joinpath(*name.split(".")))]
        sys.modules[name] = mock.MagicMock(__path__=path, __spec__=mock.Mock(_initializing=False), HAS_NPU=False)
        sys.modules[name].get_packing_device = lambda device: "cpu"
    try:
        yield importlib.import_module
    finally:
        for name in [name for name in sys.modules if name.startswith(package)]:
            del sys.modules[name]


def gptqmodel_decodes(path, config):
    """A file's matrices by their names."""
    left_out = ["gptqmodel" + part for part in ("", ".utils", ".quantization", ".utils.logger", ".utils.torch")]
    with _parts_of("gptqmodel", left_out) as load:
        return load("gptqmodel.utils.model_dequant").convert_gptq_file(path, torch.float32, config, "cpu")


def auto_round(packing, bits, symmetric):
    """A function from a matrix to the tensors that AutoRound packs, and what its own kernels take them for."""
    packages = [
        "auto_round" + part
        for part in ("", ".utils", ".export", ".export.export_to_awq", "_extension", "_extension.torch")
    ]
    with _parts_of("auto_round", packages) as load:
        awq = load("auto_round.export.export_to_awq.utils")
        gptq = load("auto_round_extension.torch.qlinear_torch" + ("_zp" if packing == "auto_round:auto_gptq" else ""))

    def quantize(weight):
        (rows, cols), middle = weight.shape, 1 << bits - 1
        scales = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / middle).half()
        zeros = torch.full(scales.shape, middle) + (0 if symmetric else torch.randint(-1, 2, scales.shape))
        spread, offsets = scales.float().repeat_interleave(32, 1), zeros.repeat_interleave(32, 1)
        linear = torch.nn.Linear(cols, rows, bias=False).requires_grad_(False)
        linear.weight.copy_((((weight / spread).round() + offsets).clamp(0, 2 * middle - 1) - offsets) * spread)
        if packing == "auto_round:auto_awq":
            module = awq.WQLinear_GEMM.from_linear(
                linear, bits, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
            )
            return dict(module.state_dict()), awq.dequantize_gemm(
                module.qweight, module.qzeros, module.scales.float(), bits, 32
            ).T
        module = gptq.QuantLinear(bits, 32, cols, rows, bias=False)
        module.device = "cpu"
        module.pack(linear, scales, zeros)
        module.post_init()
        return {key: part.clone() for key, part in module.state_dict().items()}, module.float()(torch.eye(cols)).T

    return quantize


def mlx_quantizes(weight, **scheme):
    """A matrix or a bank: its tensors, and what MLX decodes them to."""

    def to_torch(array):
        return torch.from_numpy(np.array(array.view(mx.uint8))).view(getattr(torch, str(array.dtype).split(".")[-1]))

    codes, *factors = mx.quantize(mx.array(weight.numpy()).astype(mx.bfloat16), **scheme)
    exact = [one.astype(mx.float32) if one.dtype == mx.bfloat16 else one for one in factors]
    parts = dict(zip(("weight", "scales", "biases"), map(to_torch, (codes, *factors)), strict=False))
    return parts, to_torch(mx.dequantize(codes, *exact, **scheme, dtype=mx.float32))


def compress(scheme, rows, cols, weight=None):
    """compressed-tensors' own scales, rounding and packing."""
    module, args = torch.nn.Linear(cols, rows, bias=False).requires_grad_(False), scheme.weights
    quantization.initialize_module_for_quantization(module, scheme)
    module.weight += module.weight.std() * torch.randn(rows, 1) / 2
    if weight is not None:
        module.weight.copy_(weight)
    grid = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.reshape(grid[0], rows // grid[0], grid[1], -1)
    extra = {}
    if args.strategy == "tensor_group":
        extra["global_scale"] = module.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, **extra)
    module.weight_scale.data = scale.reshape(module.weight_scale.shape)
    if not args.symmetric:
        module.weight_zero_point.data = zero
    compressors.compress_module(module)
    parts = {key: value.clone() for key, value in module.state_dict().items()}
    compressors.decompress_module(module)
    return parts, module.weight


def scheme_of(preset, **changes):
    weights = quantization.preset_name_to_scheme(preset, ["Linear"]).weights
    return quantization.QuantizationScheme(targets=["Linear"], weights=weights.model_copy(update=changes))


def _fp8_blocks(weight):
    scales = torch.rand(weight.shape[0] // 128, weight.shape[1] // 128) * 1e-3 + 1e-3
    codes = (weight / 1.5e-3).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, transformers_decodes(codes, scales)


def _compressed(format, preset, **changes):
    scheme = scheme_of(preset, **changes)
    return {"quant_method": "compressed-tensors"}, format, lambda weight: compress(scheme, *weight.shape, weight)


def _int8_rows(weight):
    return compress(quantization.preset_name_to_scheme("W8A8", ["Linear"]), *weight.shape, weight)


def _nvfp4(weight):
    """Its own decoder rounds to bf16, so the values are from the formula."""
    parts, _ = compress(scheme_of("NVFP4A16"), *weight.shape, weight)
    codes = torch.stack([parts["weight_packed"] & 15, parts["weight_packed"] >> 4], -1).flatten(1).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - codes // 8 * 2)
    return parts, values * parts["weight_scale"].float().repeat_interleave(16, 1) / parts["weight_global_scale"]


def _gptq_or_awq(method):
    """From their formulas, with zero points of 8 and groups of 32."""

    def words(nibbles, order):
        return (nibbles.unflatten(-1, (-1, 8))[..., order] << torch.arange(0, 32, 4)).sum(-1).int()

    def quantize(weight):
        scales = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7).half()
        spread = scales.float().repeat_interleave(32, 1)
        codes, zeros = (weight / spread).round().long() + 8, torch.full(scales.T.shape, 8)
        if method == "awq":
            parts = {"qweight": words(codes.T, [0, 2, 4, 6, 1, 3, 5, 7]), "qzeros": words(zeros, list(range(8)))}
        else:
            parts = {"qweight": words(codes, list(range(8))).T, "qzeros": words(zeros - 1, list(range(8)))}
        return parts | {"scales": scales.T}, (codes - 8) * spread

    return {"quant_method": method, "bits": 4, "group_size": 32}, "int4", quantize


# The quantization_config, moeq's format, and a function from a matrix to its tensors and what they decode to.
QUANTIZERS = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block", _fp8_blocks),
    "fp8_channel": _compressed("fp8_channel", "FP8_DYNAMIC"),
    "mxfp8": _compressed("mxfp8", "MXFP8"),
    "mxfp4": _compressed("mxfp4_hf", "MXFP4A16"),
    "nvfp4": ({"quant_method": "compressed-tensors"}, "nvfp4_hf", _nvfp4),
    "int4": _compressed("int4", "W4A16", group_size=32),
    "w8a8": ({"quant_method": "compressed-tensors", "format": "int-quantized"}, "int8", _int8_rows),
    "w8a16": _compressed("uint8", "W8A16", strategy="group", group_size=32),
    "gptq": _gptq_or_awq("gptq"),
    "awq": _gptq_or_awq("awq"),
}
