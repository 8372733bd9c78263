"""A plug-in of pytest that gives PyTorch the emulated GPU as `cuda`.

A tensor is on that GPU if its memory is. PyTorch's own operations wait for their stream and then run on the host, so a
graph replays only moeq's. Those of moeq stay on their stream until something waits for them.
"""

import contextlib
import ctypes
import weakref
from ctypes import c_bool, c_size_t, c_void_p

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
Tensor = torch.Tensor


def native(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"moeq_emulation_{name}", ctypes.CDLL("libmoeq.so.0")))


allocate, free = native("allocate", c_void_p, c_void_p, c_size_t), native("free", None, c_void_p)
holds, is_idle = native("holds", c_bool, c_void_p), native("is_idle", c_bool, c_void_p)
wait, wait_for_device = native("wait", None, c_void_p), native("wait_for_device", None)
begin_capture, end_capture = native("begin_capture", None, c_void_p), native("end_capture", c_size_t, c_void_p)
replay = native("replay", None, c_size_t, c_void_p)


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = id(self) if handle is None else handle

    def query(self):
        return is_idle(self.cuda_stream)

    def synchronize(self):
        wait(self.cuda_stream)


streams = [Stream(0)]


@contextlib.contextmanager
def on_stream(stream):
    streams.append(stream)
    try:
        yield
    finally:
        streams.pop()


class Graph:
    @contextlib.contextmanager
    def capture(self):
        wait_for_device()
        self.stream = Stream()
        begin_capture(self.stream.cuda_stream)
        try:
            with on_stream(self.stream):
                yield
        finally:
            self.number = end_capture(self.stream.cuda_stream)

    def replay(self):
        replay(self.number, streams[-1].cuda_stream)


def is_on_gpu(tensor):
    return holds(tensor.untyped_storage().data_ptr())


def upload(tensor):
    if is_on_gpu(tensor):
        return tensor
    dense = tensor.detach().clone()
    size = max(dense.nbytes, dense.itemsize)
    address = allocate(streams[-1].cuda_stream, size)
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, free, address)
    return torch.frombuffer(memory, dtype=dense.dtype).as_strided(dense.shape, dense.stride()).copy_(dense)


class EmulatedGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        keywords.pop("pin_memory", None)
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor)]
        reads_gpu = any(map(is_on_gpu, tensors))
        if reads_gpu and function == Tensor.device.__get__:
            return GPU
        if reads_gpu and function == Tensor.__dlpack_device__:
            return 2, 0
        if function == Tensor.__dlpack__:
            keywords.pop("stream", None)
            return function(*arguments, **keywords)
        assert not (reads_gpu and function in (Tensor.numpy, Tensor.__array__)), "NumPy cannot read a GPU's memory"
        if reads_gpu and function not in (Tensor.copy_, Tensor.__getitem__):
            assert all(is_on_gpu(one) or one.ndim == 0 for one in tensors), f"{function} has tensors on both devices"

        if reads_gpu:
            streams[-1].synchronize()
        target = {Tensor.cuda: GPU, Tensor.cpu: "cpu"}.get(function)
        if function == Tensor.to and isinstance(arguments[1], str | torch.device):
            target = arguments[1]
        if target is not None:
            return upload(arguments[0]) if torch.device(target).type == "cuda" else arguments[0].clone()
        device = keywords.pop("device", None)
        result = function(*arguments, **keywords)
        writes_gpu = reads_gpu and function != Tensor.copy_ if device is None else torch.device(device).type == "cuda"
        return tree_map_only(Tensor, upload, result) if writes_gpu else result


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch):
    replacements = {
        "CUDAGraph": Graph,
        "Stream": Stream,
        "_sleep": lambda cycles: None,
        "current_stream": lambda device=None: streams[-1],
        "device": contextlib.nullcontext,
        "get_device_capability": lambda: (9, 0),
        "get_device_name": lambda: "an emulated GPU",
        "graph": Graph.capture,
        "stream": on_stream,
        "synchronize": wait_for_device,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    with EmulatedGpu():
        yield
    wait_for_device()
