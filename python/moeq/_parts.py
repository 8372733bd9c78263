"""What `Experts` is built from, for those who need its matrices apart too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from moeq._arrays import Array
from moeq._context import Options, core_context
from moeq._operators import Activation, Experts
from moeq._weights import PackedWeights, Weights


@dataclass
class ExpertParts:
    """The lists have gate, up and down, or None. The matrices are packed at once, if the options ask for it."""

    matrices: list[Any]
    biases: list[Array | None]
    activation: str | Activation
    weight_before_expert: bool
    options: Options
    expert_map: Array | None = None

    def __post_init__(self) -> None:
        context = core_context(self.options)
        for i, matrix in enumerate(self.matrices):
            if isinstance(matrix, Weights) and self.options.get("repack", True):
                self.matrices[i] = PackedWeights._wrap(matrix._core.pack(context, False), matrix, context.device)

    @property
    def nbytes(self) -> int:
        """Of the memory that they hold."""
        held = [matrix for matrix in self.matrices if isinstance(matrix, PackedWeights)]
        viewed = [matrix._core for matrix in self.matrices if isinstance(matrix, Weights)]
        biases = sum(4 * math.prod(bias.shape) for bias in self.biases if bias is not None)
        return (
            sum(one.nbytes for one in held) + sum(math.prod(one.shape[:2]) * one.row_bytes for one in viewed) + biases
        )

    def build(self) -> Experts:
        gate, up, down = self.matrices
        gate_bias, up_bias, down_bias = self.biases
        return Experts(
            gate,
            up,
            down,
            self.activation,
            gate_bias=gate_bias,
            up_bias=up_bias,
            down_bias=down_bias,
            weight_before_expert=self.weight_before_expert,
            expert_map=self.expert_map,
            **self.options,
        )

    def __deepcopy__(self, memo: object) -> ExpertParts:
        return self
