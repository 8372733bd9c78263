"""An MoE block in PyTorch whose experts run in moeq, compiled as one graph."""

import torch

import moeq
import moeq.torch


class Block(torch.nn.Module):
    def __init__(self, experts: int = 8, hidden: int = 256, inner: int = 512) -> None:
        super().__init__()

        def bank(rows: int, cols: int) -> moeq.Weights:
            return moeq.quantize(torch.randn(experts, rows, cols) / cols**0.5, "q4_k")

        self.router = torch.nn.Linear(hidden, experts)
        self.experts = moeq.torch.Experts(bank(inner, hidden), bank(inner, hidden), bank(hidden, inner))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.router(x).softmax(-1).topk(2)
        y: torch.Tensor = x + self.experts(x, ids, weights)
        return y


with torch.inference_mode():
    print(torch.compile(Block(), fullgraph=True)(torch.randn(4, 256)).shape)
