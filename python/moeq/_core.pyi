import os
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Operand: TypeAlias = Weights | PackedWeights
_Shape: TypeAlias = tuple[int, int, int]

class FileFormatError(ValueError): ...
class UnsupportedError(ValueError): ...

def version() -> str: ...
def isas() -> list[str]: ...
def formats() -> list[str]: ...
def format_name(format: str, /) -> str: ...
def block_bytes(format: str, /) -> int: ...
def supports(format: str, device: str, /) -> bool: ...
def view(array: object, /) -> tuple[_Array, str]: ...
def writable_view(array: object, /) -> tuple[_Array, str]: ...
def export_bfloat16(bits: _Array, /) -> object: ...

class Context:
    threads: int
    partitions: int
    device: str
    isa: str
    scratch_bytes: int
    @staticmethod
    def make(shared: bool, threads: int, device: str, partitions: int, isa: str, /) -> Context: ...

class Options:
    @staticmethod
    def make(context: Context, precision: str, kernel: str, batch_invariant: bool, repack: bool, /) -> Options: ...

class PackedWeights:
    nbytes: int
    def unpack(self, expert: int, out: _Array, /) -> None: ...

class Weights:
    format: str
    shape: _Shape
    scale_shape: _Shape
    row_bytes: int
    @staticmethod
    def make(
        format: str,
        shape: _Shape,
        buffers: list[_Array],
        expert_stride: int,
        scales: _Array | None,
        block: tuple[int, int],
        zero_points: _Array | None,
        group_index: _Array | None,
        /,
    ) -> Weights: ...
    def buffers(self) -> list[_Array]: ...
    def dequantize(self, out: _Array, /) -> None: ...
    def pack(self, context: Context, /) -> PackedWeights: ...

class Router:
    @staticmethod
    def make(
        top_k: int,
        scoring: str,
        normalize: bool,
        bias: _Array | None,
        groups: int,
        top_groups: int,
        group_scoring: str,
        scale: float,
        options: Options,
        /,
    ) -> Router: ...
    def run(self, logits: _Array, ids: _Array, weights: _Array, stream: int, /) -> None: ...
    def explain(self, tokens: int, /) -> str: ...

class Experts:
    @staticmethod
    def make(
        gate: _Operand | None,
        up: _Operand,
        down: _Operand,
        activation: str | tuple[Any, ...],
        gate_bias: _Array | None,
        up_bias: _Array | None,
        down_bias: _Array | None,
        weight_before_expert: bool,
        options: Options,
        /,
    ) -> Experts: ...
    def run(self, x: _Array, ids: _Array, weights: _Array, y: _Array, stream: int, /) -> None: ...
    def explain(self, tokens: int, /) -> str: ...

class Linear:
    def __init__(self, weights: _Operand, options: Options, /) -> None: ...
    def run(self, x: _Array, ids: _Array | None, y: _Array, stream: int, /) -> None: ...
    def explain(self, tokens: int, /) -> str: ...

class LinearGroup:
    def __init__(self, weights: list[_Operand], options: Options, /) -> None: ...
    def run(self, x: _Array, y: list[_Array], stream: int, /) -> None: ...
    def explain(self, tokens: int, /) -> str: ...

class Layer:
    top_k: int
    num_experts: int
    hidden_size: int
    intermediate_size: int
    def run(self, x: _Array, token_ids: _Array | None, y: _Array, stream: int, /) -> None: ...
    def route(self, x: _Array, ids: _Array, weights: _Array, stream: int, /) -> None: ...
    def explain(self, tokens: int, /) -> str: ...

class Checkpoint:
    architecture: str
    files: list[Path]
    moe_layers: list[int]
    def __init__(self, path: str | os.PathLike[str], /) -> None: ...
    def weights(self, layer: int, /) -> tuple[Weights, Weights | None, Weights, Weights]: ...
    def layer(self, layer: int, options: Options, /) -> Layer: ...
