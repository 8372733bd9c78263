"""One layer's CPU experts, behind kt-kernel's methods."""

from __future__ import annotations

import math
import os
import re
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

import moeq
from moeq import _core
from moeq._arrays import FLOATS, float_dtype, matrix, to_numpy
from moeq._context import integer
from moeq.kt import _streams
from moeq.kt._buffers import Buffers, Deferred, Slot
from moeq.kt._export import LAYOUTS, write_expert

# The files decide the format. These methods quantize files of floats, and need no conversion beforehand.
_QUANTIZING = {"AMXINT4": "q4_0", "MOE_INT4": "q4_0", "AMXINT8": "q8_0", "MOE_INT8": "q8_0"}
_AS_STORED = ("BF16", "FP8", "FP8_PERCHANNEL", "GPTQ_INT4", "LLAMAFILE", "MXFP4", "MXFP8", "NVFP4", "RAWINT4")
_EXPORTING = {
    "BF16": "bf16",
    "FP8": "fp8_block",
    "FP8_PERCHANNEL": "fp8_channel",
    "MXFP4": "mxfp4_hf",
    "MXFP8": "mxfp8",
    "RAWINT4": "int4",
}
_ACTIVATION_KEYS = re.compile(r'"(?:mlp_)?hidden_act(?:ivation)?"\s*:\s*"(\w+)"')


def generate_gpu_experts_masks(activation_freq: Tensor, num_gpu_experts: int) -> Tensor:
    """From counts, [layers, experts], a mask of the most used experts of the whole model."""
    order = activation_freq.cpu().flatten().argsort(descending=True, stable=True)
    return (order.argsort() < num_gpu_experts).view(activation_freq.shape)


class _Model:
    """What the layers of one model share."""

    alive: ClassVar[weakref.WeakValueDictionary[tuple[Path, int], _Model]] = weakref.WeakValueDictionary()

    def __init__(self, path: Path, top_k: int) -> None:
        in_gguf = path.is_dir() and not any(path.glob("*.safetensors"))
        files = sorted(file for file in path.glob("*.gguf") if not file.name.startswith("mmproj")) if in_gguf else []
        self.checkpoint = moeq.Checkpoint(files[0] if files else path, experts_only=True)
        if len(files) > len(self.checkpoint.files):
            raise ValueError(f"{path} holds several GGUF models: give one's file as weight_path")
        config = self.checkpoint.files[0].with_name("config.json")
        names = _ACTIVATION_KEYS.findall(config.read_text("utf-8-sig")) if config.exists() and not files else []
        self.has_other_activation = bool(names) and not any(name.startswith(("silu", "swi")) for name in names)
        self.buffers, self.exporter = Buffers(top_k), ThreadPoolExecutor(1, "moeq-export")
        self.wrappers: weakref.WeakSet[KTMoEWrapper] = weakref.WeakSet()

    @classmethod
    def at(cls, weight_path: str | os.PathLike[str], top_k: int) -> _Model:
        key = Path(weight_path).absolute(), top_k
        model = cls.alive[key] = cls.alive.get(key) or cls(*key)
        return model


class KTMoEWrapper:
    """`gpu_experts_mask`, or else `num_gpu_experts` (the ids below it), names the experts that the host runs itself.

    All the experts are loaded, since the mask may be changed in place at any time. `cpu_save` has no effect, and
    `chunked_prefill_size` is no limit.
    """

    _capture_batch_sizes: ClassVar[list[int]] = []

    def __init__(
        self,
        layer_idx: int,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        moe_intermediate_size: int,
        gpu_experts_mask: Tensor | None = None,
        cpuinfer_threads: int | None = None,
        threadpool_count: int | None = None,
        weight_path: str | os.PathLike[str] | None = None,
        chunked_prefill_size: int | None = None,
        cpu_save: bool = False,
        max_deferred_experts_per_token: int | None = None,
        method: str = "AMXINT4",
        numa_nodes: Sequence[int] | None = None,
        mode: str = "inference",
        num_gpu_experts: int = 0,
        *,
        swiglu_limit: float = 0.0,
        swiglu_alpha: float = 0.0,
        precision: str = "auto",
        **training: object,
    ) -> None:
        if mode != "inference":
            raise moeq.UnsupportedError(f"mode is {mode!r}, and moeq is for inference only")
        for name in training:
            raise TypeError(f"unexpected keyword argument {name!r}")
        self.method = str(method).upper()
        if self.method not in (*_QUANTIZING, *_AS_STORED):
            raise ValueError(f"method {method!r} is not one of {', '.join((*_QUANTIZING, *_AS_STORED))}")
        if numa_nodes is not None and list(numa_nodes) != list(range(len(numa_nodes))):
            raise moeq.UnsupportedError("moeq takes the NUMA nodes that the process may use: choose them with numactl")
        if weight_path is None:
            raise ValueError("weight_path is needed")
        self.layer_idx, self.num_experts = integer(layer_idx, "layer_idx"), integer(num_experts, "num_experts")
        self.num_experts_per_tok = integer(num_experts_per_tok, "num_experts_per_tok")
        self.hidden_size, self.moe_intermediate_size = hidden_size, moe_intermediate_size
        self.weight_path, self.chunked_prefill_size = weight_path, chunked_prefill_size
        self.max_deferred_experts_per_token = integer(
            max_deferred_experts_per_token or 0, "max_deferred_experts_per_token"
        )

        self._mask = torch.arange(num_experts, device="cpu") < num_gpu_experts
        if gpu_experts_mask is not None:
            self.gpu_experts_mask = gpu_experts_mask
        partitions = threadpool_count or len(numa_nodes or ()) or None
        self._options: Any = {"threads": cpuinfer_threads, "partitions": partitions, "precision": precision}
        limit = swiglu_limit or math.inf
        given = moeq.Activation("silu", swiglu_alpha or 1, limit, limit, up_offset=1 if swiglu_alpha else 0)

        self._model = _Model.at(weight_path, self.num_experts_per_tok)
        # The host's arguments describe SwiGLU, which is all that ktransformers runs.
        is_known = self._model.checkpoint._core.knows_family
        self._activation = given if swiglu_limit or swiglu_alpha or not is_known else None
        self._source = self._model.checkpoint.weights(layer_idx)
        if self._source.up.shape[1:] != (moe_intermediate_size, hidden_size):
            raise ValueError(
                f"moe_intermediate_size and hidden_size are {moe_intermediate_size, hidden_size}, "
                f"and layer {layer_idx} of {weight_path} has {self._source.up.shape[1:]}"
            )
        if not is_known and (self._source.gate is None or self._model.has_other_activation):
            raise moeq.UnsupportedError(f"the experts of {self._model.checkpoint.architecture!r} do not have SwiGLU")
        self._refuse_fused_shared_experts()
        self._model.wrappers.add(self)
        self._experts: moeq.Experts | None = None
        self._calls: dict[tuple[Slot, int], _core.StreamCall] = {}
        weakref.finalize(self, self._model.buffers.release, self._calls).atexit = False
        self._submitted: tuple[Slot, _core.StreamCall, Tensor | None] | None = None
        self._exports: list[Future[None]] = []

    def _refuse_fused_shared_experts(self) -> None:
        """SGLang then adds to both counts. Redundant experts add only to the first."""
        stored, top_k = self._source.up.shape[0], self._source.top_k
        if self.num_experts > stored and self.num_experts_per_tok > top_k > 0:
            raise moeq.UnsupportedError(
                f"layer {self.layer_idx} arrives with {self.num_experts} experts and {self.num_experts_per_tok} for a "
                f"token, and the checkpoint has {stored} and {top_k}: its shared expert is fused with the others. "
                "Start SGLang with --disable-shared-experts-fusion"
            )

    @property
    def gpu_experts_mask(self) -> Tensor:
        """It is read when the stream reaches a call, so a captured graph follows it too."""
        return self._mask

    @gpu_experts_mask.setter
    def gpu_experts_mask(self, mask: Tensor) -> None:
        if mask.shape != self._mask.shape:
            raise ValueError(f"gpu_experts_mask has shape {tuple(mask.shape)}, and must have ({self.num_experts},)")
        self._mask.copy_(mask)

    @property
    def num_gpu_experts(self) -> int:
        return int(self._mask.sum())

    def load_weights(self, physical_to_logical_map_cpu: Tensor | None = None) -> None:
        """The map gives the checkpoint's expert for each id."""
        slots = torch.arange(self.num_experts) if physical_to_logical_map_cpu is None else physical_to_logical_map_cpu
        if len(slots) != self.num_experts:
            raise ValueError(f"the map has {len(slots)} entries, and num_experts is {self.num_experts}")
        format = _QUANTIZING.get(self.method) if self._source.up.format in FLOATS else None
        self._experts = self._model.checkpoint.experts(
            self.layer_idx, format, expert_map=slots.cpu(), activation=self._activation, **self._options
        )
        for call in self._calls.values():
            call.set_experts(self._experts._core)

    def _loaded(self) -> moeq.Experts:
        if self._experts is None:
            raise RuntimeError(f"layer {self.layer_idx} has no weights yet: call load_weights")
        return self._experts

    def _call_for(self, slot: Slot, deferred: int) -> _core.StreamCall:
        if (slot, deferred) not in self._calls:
            tensors = slot.x, slot.ids, slot.weights, slot.y, slot.deferred_y
            arrays = [matrix(to_numpy(tensor, "a buffer", writable=True), "a buffer") for tensor in tensors]
            mask = self._mask.numpy().view("uint8")
            self._calls[slot, deferred] = _core.StreamCall(self._loaded()._core, arrays, mask, deferred)
        return self._calls[slot, deferred]

    def submit_forward(self, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, cuda_stream: Any) -> None:
        """Queue the copies to the host and the start of the experts. Ids out of range or masked are skipped."""
        self._loaded()
        if hidden_states.shape[-1] != self.hidden_size:
            raise ValueError(f"hidden_states must have rows of {self.hidden_size}")
        float_dtype(hidden_states.dtype, "the type of hidden_states")
        x = hidden_states.detach().reshape(-1, self.hidden_size)
        tokens, shape = len(x), (len(x), self.num_experts_per_tok)
        if topk_ids.is_floating_point() or topk_ids.shape != shape or topk_weights.shape != shape:
            raise ValueError(f"topk_ids, of integers, and topk_weights must have shape {shape}")
        for earlier in self._calls.values():
            earlier.check()

        # The last layer has nobody to leave a sum to.
        defers = self.max_deferred_experts_per_token > 0 and any(
            other.layer_idx > self.layer_idx for other in self._model.wrappers
        )
        buffers, stream = self._model.buffers, _streams.stream_for(x.device, cuda_stream)
        slot = buffers.next_slot(x, max(self._capture_batch_sizes, default=0))
        call = self._call_for(slot, self.max_deferred_experts_per_token if defers else 0)

        def copy_in() -> None:
            for to, source in ((slot.x, x), (slot.ids, topk_ids), (slot.weights, topk_weights.detach())):
                to[:tokens].copy_(source, non_blocking=True)

        stream.run(copy_in)
        stream.call(call.start, call.ticket(tokens))
        left = buffers.deferred
        carried = left.rows if left and left.layer < self.layer_idx and len(left.rows) == tokens else None
        buffers.deferred = Deferred(self.layer_idx, slot.deferred_y[:tokens]) if defers else None
        self._submitted = slot, call, carried

    def sync_forward(self, hidden_states: Tensor, cuda_stream: Any) -> Tensor:
        """Queue the wait and the copy back. The result, [tokens, hidden], is overwritten by the call after next."""
        if self._submitted is None:
            raise RuntimeError("sync_forward needs a submit_forward before it")
        (slot, call, carried), self._submitted = self._submitted, None
        tokens = hidden_states.numel() // self.hidden_size
        result, stream = slot.result[:tokens], _streams.stream_for(hidden_states.device, cuda_stream)

        def copy_out() -> None:
            result.copy_(slot.y[:tokens], non_blocking=True)
            if carried is not None:
                result.add_(carried.to(result.device, non_blocking=True))

        stream.call(call.finish, call.ticket(tokens))
        stream.run(copy_out)
        call.check()
        return result

    def forward(self, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, cuda_stream: Any) -> Tensor:
        self.submit_forward(hidden_states, topk_ids, topk_weights, cuda_stream)
        return self.sync_forward(hidden_states, cuda_stream)

    def submit_write_weight_scale_to_buffer(
        self,
        gpu_tp_count: int,
        expert_id: int,
        w13_weight_ptrs: Sequence[int],
        w13_scale_ptrs: Sequence[int],
        w2_weight_ptrs: Sequence[int],
        w2_scale_ptrs: Sequence[int],
    ) -> None:
        """Start writing an expert to host memory, cut along the intermediate size. Lists have an address a rank."""
        experts, source = self._loaded(), self._source
        format = _EXPORTING.get(self.method)
        plain = source.gate is not None and all(
            one.format == format
            and one.biases is None
            and not one.hadamard_block
            and all(extra is None for extra in (one.zero_points, one.group_index, one.expert_scales, one.input_scales))
            for one in (source.gate, source.up, source.down)
        )
        if format is None or not plain:  # the method tells the host how large to make its buffers
            raise moeq.UnsupportedError(f"method {self.method} has no GPU layout for these {source.up.format} weights")
        if LAYOUTS[format][1] is None:
            w13_scale_ptrs, w2_scale_ptrs = w13_weight_ptrs, w2_weight_ptrs  # unused
        lists = w13_weight_ptrs, w13_scale_ptrs, w2_weight_ptrs, w2_scale_ptrs
        if gpu_tp_count < 1 or any(len(addresses) != gpu_tp_count or not all(addresses) for addresses in lists):
            raise ValueError(f"each list must have {gpu_tp_count} addresses, and none may be 0")
        ranks = list(zip(*lists, strict=True))
        self._exports.append(self._model.exporter.submit(write_expert, experts, expert_id, format, ranks))

    def sync_write_weight_scale_to_buffer(self) -> None:
        exports, self._exports = self._exports, []
        for error in [export.exception() for export in exports]:
            if error is not None:
                raise error

    @classmethod
    def set_capture_batch_sizes(cls, capture_bs: Sequence[int]) -> None:
        """Buffers are then large enough for all these from the first call."""
        KTMoEWrapper._capture_batch_sizes = list(capture_bs)

    @classmethod
    def get_capture_batch_sizes(cls) -> list[int]:
        return list(cls._capture_batch_sizes)

    @staticmethod
    def clear_buffer_cache() -> None:
        """Free the buffers. Graphs that were captured before must not be replayed."""
        for model in _Model.alive.values():
            for wrapper in model.wrappers:
                model.buffers.release(wrapper._calls)
            model.buffers.clear()
