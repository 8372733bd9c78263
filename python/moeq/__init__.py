"""Kernels for the expert layers of quantized mixture-of-experts models."""

from moeq import _context, _core
from moeq._attention import Attention
from moeq._checkpoint import Checkpoint, Layer, LayerWeights
from moeq._context import CacheStats, Context, Options
from moeq._core import FileFormatError, UnsupportedError
from moeq._export import ExportBuffers
from moeq._operators import Activation, Experts, Linear, LinearGroup, Router
from moeq._pending import Pending
from moeq._quantize import QuantizedActivations, quantize, quantize_activations
from moeq._weights import PackedWeights, Weights

__all__ = [
    "Activation",
    "Attention",
    "CacheStats",
    "Checkpoint",
    "Context",
    "Experts",
    "ExportBuffers",
    "FileFormatError",
    "Layer",
    "LayerWeights",
    "Linear",
    "LinearGroup",
    "Options",
    "PackedWeights",
    "Pending",
    "QuantizedActivations",
    "Router",
    "UnsupportedError",
    "Weights",
    "devices",
    "formats",
    "isas",
    "quantize",
    "quantize_activations",
    "supports",
]
__version__ = _core.version()


def devices() -> list[str]:
    """The devices that this build finds on this machine: "cpu", then "cuda:0" and so on."""
    return _core.devices()


def formats() -> list[str]:
    """The names of the weight formats."""
    return _core.formats()


def isas() -> list[str]:
    """The CPU paths that this machine can run, best first."""
    return _core.isas()


def supports(format: str, device: str = "cpu") -> bool:
    """Whether this build has kernels for the format on the device."""
    return _context.text(format, "format").lower() in formats() and _core.supports(format, str(device))
