"""Files made to cost a reader the most. `python -m hostile MOEQ` prints the time and memory that each refusal takes."""

import json
import re
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
MOST = 400_000  # tensors in a file, and values in a config
CONFIG = {"model_type": "olmoe", "num_hidden_layers": 1, "hidden_size": 2, "num_experts": 1, "num_experts_per_tok": 1}
INDEX = "model.safetensors.index.json"


def folder_of(files):
    """`files()` gives those that differ from a sound folder's."""

    def write(folder):
        for name, content in ({"config.json": json.dumps(CONFIG).encode()} | files()).items():
            (folder / name).write_bytes(content)
        return folder

    return write


def config(text):
    return folder_of(lambda: {"config.json": text()})


def index(text):
    return folder_of(lambda: {INDEX: text()})


def framed(header, data=b"\0" * 8):
    return struct.pack("<Q", len(header)) + header + data


def safetensors(header):
    return folder_of(lambda: {"model.safetensors": framed(header())})


def entry(name, shape, first, end):
    return b'"%s":{"dtype":"U8","shape":%s,"data_offsets":[%d,%d]}' % (name, str(shape).encode(), first, end)


def entries(count, *last, width=1):
    return b"{" + b",".join([*(entry(b"%0*d" % (width, i), [0], 0, 0) for i in range(count)), *last]) + b"}"


def gguf(tensors, keys, body):
    def write(folder):
        (folder / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + body())
        return folder / "m.gguf"

    return write


def tensor(name, size, offset):
    return struct.pack("<Q", len(name)) + name + struct.pack("<IQIQ", 1, size, 0, offset)


def gguf_shards(folder):
    def key(name, value):
        return struct.pack("<Q", len(name)) + name + struct.pack("<II", 4, value)

    keys = b"".join(key(b"%d" % i, 0) for i in range(65000))
    for number in range(20):
        header = b"GGUF" + struct.pack("<IQQ", 3, 0, 65002) + key(b"split.no", number) + key(b"split.count", 20)
        (folder / f"m-{number + 1:05}-of-00020.gguf").write_bytes(header + keys)
    return folder / "m-00001-of-00020.gguf"


OVERLAPPING = (entry(b"a", [4], 0, 4), entry(b"b", [4], 3, 7))
CASES = {
    "config, too large": (config(lambda: b" " * (17 * MIB)), "is over 16 MiB"),
    "config, too deep": (config(lambda: b"[" * (4 * MIB)), "nests JSON over 64 deep"),
    "config, too many values": (config(lambda: b"[" + b'"",' * (5 * MIB)), "over 400000 JSON values"),
    "config, the most values": (
        config(lambda: b"{" + b",".join(b'"%035d":""' % i for i in range(MOST - 1)) + b"}"),
        "has no model_type",
    ),
    "config, a long error": (config(lambda: b"[" + b"\n" * (MIB - 9) + b"?"), "is not valid JSON"),
    "config, a pointer": (config(lambda: b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    "config, cut off": (config(lambda: json.dumps(CONFIG).encode()[:-1]), "unexpected end of input"),
    "index, too large": (index(lambda: b" " * (81 * MIB)), "is over 80 MiB"),
    "index, too many shards": (
        index(lambda: json.dumps({"weight_map": {i: str(i) for i in range(20000)}}).encode()),
        "over 16384 shards",
    ),
    "index, absolute": (index(lambda: b'{"weight_map": {"a": "/a"}}'), "outside its folder"),
    "index, the largest, leaving the folder": (
        index(lambda: b'{"weight_map":{' + b"".join(b'"%072d":"a",' % i for i in range(1 << 20)) + b'"":"b/../../c"}}'),
        "outside its folder",
    ),
    "safetensors, header too large": (safetensors(lambda: b" " * (65 * MIB)), "header of over 48 MiB"),
    "safetensors, too deep": (safetensors(lambda: b'{"a":' * MIB), "nests JSON over 64 deep"),
    "safetensors, a long name": (safetensors(lambda: b'{"' + b"a" * (47 * MIB)), "of over 1 MiB"),
    "safetensors, too many tensors": (safetensors(lambda: entries(MOST + 1)), "the limit is 400000"),
    "safetensors, the largest, overlapping": (
        safetensors(lambda: entries(MOST - 2, *OVERLAPPING, width=73)),
        "'b' overlaps 'a'",
    ),
    "safetensors, too many dimensions": (safetensors(lambda: entries(0, entry(b"a", [1] * 9, 0, 1))), "over 8 sizes"),
    "safetensors, overflowing": (safetensors(lambda: entries(0, entry(b"a", [1 << 32] * 2, 0, 0))), "impossibly large"),
    "safetensors, a name twice": (safetensors(lambda: entries(1, entry(b"0", [0], 0, 0))), "repeats tensor '0'"),
    "safetensors, cut off": (safetensors(lambda: entries(0, entry(b"a", [9], 0, 9))), "is cut short"),
    "safetensors, big-endian": (
        folder_of(lambda: {"model.safetensors": struct.pack(">Q", 2) + b"{}"}),
        "is big-endian",
    ),
    "safetensors, too many in all": (
        folder_of(lambda: dict.fromkeys(("a.safetensors", "b.safetensors", "c.safetensors"), framed(entries(MOST)))),
        "past 1048576 tensors",
    ),
    "safetensors, one file as many shards": (
        folder_of(
            lambda: {
                INDEX: json.dumps({"weight_map": {i: "./" * i + "a" for i in range(99)}}).encode(),
                "a": framed(b'{"__metadata__":[' + b"0.1," * 250_000 + b"0]}"),
            }
        ),
        "values of metadata",
    ),
    "gguf, header too large": (
        gguf(0, 1, lambda: struct.pack("<QIIQ", 0, 9, 8, 1 << 40) + bytes(65 * MIB)),
        "header of over 48 MiB",
    ),
    "gguf, too many keys": (gguf(0, 65537, bytes), "the limit is 65536"),
    "gguf, too many dimensions": (gguf(1, 0, lambda: struct.pack("<QI", 0, 5)), "has 5 dimensions"),
    "gguf, the largest, overlapping": (
        gguf(MOST, 0, lambda: b"".join(tensor(b"%093d" % i, i >> 18 << 3, 0) for i in range(MOST))),
        "takes 0 bytes, and as f32 needs 32",
    ),
    "gguf, the largest, of no family": (
        gguf(MOST, 0, lambda: b"".join(tensor(b"%093d" % i, 0, 0) for i in range(MOST))),
        "has no general.architecture",
    ),
    "gguf, too many in all": (gguf_shards, "past 1048576 tensors and keys"),
}


def refuse(moeq, path):
    """The message, the seconds and the peak memory. A child of Python would start from Python's own peak."""
    start = time.perf_counter()
    done = subprocess.run(["time", "--format=%M", moeq, "inspect", path], capture_output=True, text=True, check=False)
    said = re.fullmatch(r"moeq: (.*)\nCommand exited with non-zero status 2\n(\d+)\n", done.stderr)
    assert said, done.stderr
    return said[1], time.perf_counter() - start, 1024 * int(said[2])


if __name__ == "__main__":
    for name, (write, _) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            _, seconds, peak_bytes = refuse(sys.argv[1], write(Path(folder)))
        print(f"{name:42}{seconds:6.2f} s{peak_bytes / 1e6:6.0f} MB")
