"""ggml's own quantizers and decoders, if MOEQ_TEST_GGML names a libggml-base.so."""

import ctypes
import functools
import os

import numpy as np
import pytest

needed = pytest.mark.skipif("MOEQ_TEST_GGML" not in os.environ, reason="set MOEQ_TEST_GGML to a libggml-base.so")


@functools.cache
def library():
    ggml = ctypes.CDLL(os.environ["MOEQ_TEST_GGML"])
    ggml.ggml_type_name.restype = ctypes.c_char_p
    ggml.ggml_row_size.restype = ctypes.c_size_t
    return ggml


def type_of(format):
    return next(n for n in range(44) if (library().ggml_type_name(n) or b"").decode().lower() == format)


def pointer(array):
    return None if array is None else ctypes.c_void_p(array.ctypes.data)


def quantize(values, format, importance=None):
    rows, cols = map(ctypes.c_int64, values.shape)
    data = np.empty((len(values), library().ggml_row_size(type_of(format), cols)), np.uint8)
    start = ctypes.c_int64(0)
    library().ggml_quantize_chunk(
        type_of(format), pointer(values), pointer(data), start, rows, cols, pointer(importance)
    )
    return data


def decode(data, format, shape):
    values = np.empty(shape, np.float32)
    name = format[:-1] + "K" if format.endswith("_k") else format
    getattr(library(), f"dequantize_row_{name}")(pointer(data), pointer(values), ctypes.c_int64(values.size))
    return values
