"""Putting copies and host functions in a CUDA stream's order. The driver is called directly, so any build will do."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class Stream:
    """For tensors on the CPU: everything happens at once."""

    def run(self, work: Callable[[], object]) -> None:
        """`work` is made of PyTorch's operators."""
        work()

    def call(self, function: int, argument: int) -> None:
        """A native function, which needs no GIL. A graph that captures it calls it at each replay."""
        HostFunction(function)(argument)


class CudaStream(Stream):
    def __init__(self, device: torch.device, handle: int) -> None:
        self.device, self.handle = device, handle

    def run(self, work: Callable[[], object]) -> None:
        stream = torch.cuda.current_stream(self.device)
        if stream.cuda_stream != self.handle:
            default = torch.cuda.default_stream(self.device)
            stream = torch.cuda.get_stream_from_external(self.handle, self.device) if self.handle else default
        with stream:
            work()

    def call(self, function: int, argument: int) -> None:
        with torch.cuda.device(self.device):  # the handle 0 is a stream of the current device
            status = driver().cuLaunchHostFunc(*map(ctypes.c_void_p, (self.handle, function, argument)))
        if status != 0:
            raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {status}")


def stream_for(device: torch.device, handle: Any) -> Stream:
    if device.type == "cpu":
        return Stream()
    if device.type != "cuda" or torch.version.cuda is None:
        raise ValueError(f"hidden_states is on {device}, and must be on the CPU or an NVIDIA GPU")
    handle = torch.cuda.current_stream(device) if handle is None else handle
    return CudaStream(device, int(getattr(handle, "cuda_stream", handle)))
