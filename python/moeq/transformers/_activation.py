"""An experts module defines its activation in code, with no flag for a clamp. So candidates are tried against it."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers.utils.logging import get_logger

import moeq
from moeq.transformers._layout import Layout, activate
from moeq.transformers._modules import Site

# Pairs of gate and up values, out to beyond any model's clamp.
_VALUES = [sign * size for sign in (-1, 1) for size in (0.1, 0.4, 0.9, 1.7, 2.7, 4.1, 6.5, 9.0, 30.0, 500.0)]
_PAIRS = np.array([(gate, up) for gate in _VALUES for up in _VALUES], np.float32)


def _candidates(module: Any) -> Iterator[moeq.Activation]:
    def settings(word: str) -> list[float]:
        return [v for name, v in vars(module).items() if word in name and isinstance(v, int | float) and v > 0]

    for limit in (math.inf, *settings("limit")):
        for kind in ("silu", "gelu", "gelu_tanh", "relu", "relu2"):
            yield moeq.Activation(kind, gate_limit=limit, up_limit=limit)
            yield moeq.Activation(kind, output_limit=limit, up_limit=limit)
        for alpha in settings("alpha"):
            yield moeq.Activation("silu", alpha, gate_limit=limit, up_limit=limit, up_offset=1)
    soft_limits = (*settings("softcap"), *settings("beta"))
    for gate_limit, up_limit in itertools.product(soft_limits, (*soft_limits, math.inf)):
        yield moeq.Activation("situ", gate_limit=gate_limit, up_limit=up_limit)


def _in_moeq(activation: moeq.Activation, gated: bool) -> Any:
    """Through an expert that is one value wide."""
    gate, up, down = (
        moeq.Weights(np.array(m, np.float32), "f32", np.shape(m)) for m in ([[1, 0]], [[0, 1]], [[1], [0]])
    )
    expert = moeq.Experts(gate if gated else None, up, down, activation, precision="f32", threads=1)
    return expert(_PAIRS, np.zeros((len(_PAIRS), 1), np.int32), np.ones((len(_PAIRS), 1)))[:, 0]


def find_activation(site: Site) -> moeq.Activation | None:
    """None if moeq lacks it."""
    module, pairs = site.module, torch.from_numpy(_PAIRS).clone()
    gated = Layout.of(module).gated
    with torch.no_grad():
        wanted = activate(module, pairs if gated else pairs[:, 1:])[:, 0]
    tolerance = 1e-5 * (np.abs(wanted.numpy()) + np.abs(_PAIRS[:, 1]) + 1)
    for activation in _candidates(module):
        if (np.abs(_in_moeq(activation, gated) - wanted.numpy()) <= tolerance).all():
            return activation
    get_logger("transformers").warning_once(
        f"moeq lacks the activation of {type(module).__name__}, so PyTorch applies it, which is slower"
    )
    return None
