"""What can be said of the CUDA back end without a GPU. tests/cuda has the rest."""

import collections
import importlib
import re
import subprocess
import sys

import numpy as np
import pytest

import moeq
from moeq._gpu_arrays import GpuArray

needs_cuda_build = pytest.mark.skipif(not moeq.supports("f32", "cuda"), reason="needs a build with CUDA")
TENSOR_INSTRUCTIONS = {
    "80": {"Bf16Product": "HMMA.16816.F32.BF16"},
    "89": {"Bf16Product": "HMMA.16816.F32.BF16", "Fp8Product": "QMMA.16832.F32.E4M3"},
    "90a": {"Bf16Product": "HGMMA.64x", "Fp8Product": "QGMMA.64x"},
    "120f": {"Bf16Product": "HMMA.16816.F32.BF16", "Fp8Product": "QMMA.16832.F32.E4M3", "Fp4Product": "OMMA.SF.16864"},
}
for products in TENSOR_INSTRUCTIONS.values():
    products["Int8Product"] = "IMMA.168"


def cached(build_dir, name):
    return re.search(rf"^{name}:\w+=(.*)", (build_dir / "CMakeCache.txt").read_text(), re.M)[1]


@pytest.fixture(scope="module")
def counter(source_dir):
    sys.path.append(str(source_dir / "bench"))
    yield importlib.import_module("gpu_loop_counts")
    sys.path.pop()


@pytest.fixture(scope="module")
def kernels(counter, build_dir):
    return counter.kernels_of_build(build_dir)


@needs_cuda_build
def test_kernels_use_the_instructions_meant(kernels, build_dir):
    seen = collections.defaultdict(set)
    for where, instructions in kernels.items():
        architecture, code = where.split()[0].removeprefix("sm_"), "\n".join(text for _, text in instructions)
        architecture = {"90": "90a", "120": "120f"}.get(architecture, architecture)
        if "matvec" in where:
            assert "IDP.4A" in code or re.search("F32|F16|FP8|Int4ByColumn", where), where
            continue
        product = re.search("(Bf16|Int8|Fp8|Fp4)Product", where)[0]
        if instruction := TENSOR_INSTRUCTIONS.get(architecture, {}).get(product):
            assert instruction in code, where
            assert ("LDGSTS" if architecture.startswith("8") else "UBLKCP") in code, where
            # The assembler makes every wgmma wait if it runs out of registers.
            assert architecture != "90a" or code.count("GMMA.64x") >= 4 * code.count("WARPGROUP.DEPBAR"), where
            seen[architecture].add(product)
    built = cached(build_dir, "MOEQ_CUDA_ARCHITECTURES").split(";")
    assert seen == {name: set(products) for name, products in TENSOR_INSTRUCTIONS.items() if name in built}


@needs_cuda_build
def test_no_kernel_spills_or_has_gained_instructions(counter, kernels, build_dir):
    compiler = subprocess.check_output([cached(build_dir, "CMAKE_CUDA_COMPILER"), "--version"], text=True)
    if "release 13.0" not in compiler:
        pytest.skip("the counts on record are those of the compiler that `make nvcc` installs")
    counts = {where: counter.count(where, code) for where, code in kernels.items() if not where.startswith("sm_89")}
    assert not list(counter.complaints(counts))


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q4_K", "Int4", "Int4WithZeros", "MXFP4", "MXFP4_HF", "NVFP4"])
def test_the_record_has_at_most_two_and_a_half_instructions_for_a_weight(counter, format):
    counts = re.findall(rf"(\d+) sm_\d+ gemm<Bf16Product<{format},(?:32|64)>>", counter.RECORD.read_text())
    assert len(counts) == 6
    assert all(0 < int(count) <= 2.5 * counter.WEIGHTS_PER_TURN for count in counts)


@needs_cuda_build
def test_the_emulations_fragments_are_those_of_cute(counter, build_dir, source_dir, tmp_path):
    cute = counter.installed("nvidia-cutlass", "source/include/cute/tensor.hpp").parents[1]
    program, source = tmp_path / "check", source_dir / "tests/emulation/fragments_check.cpp"
    subprocess.run(
        [
            cached(build_dir, "CMAKE_CUDA_COMPILER"),
            "-std=c++20",
            "-w",
            f"-I{cute}",
            "-cudart=none",
            source,
            "-o",
            program,
        ],
        check=True,
    )
    assert re.fullmatch(r"\d{5} checked, 0 wrong\n", subprocess.run([program], capture_output=True, text=True).stdout)


@needs_cuda_build
def test_a_cuda_build_says_why_it_has_no_gpu():
    if len(moeq.devices()) > 1:
        pytest.skip("this machine has a GPU")
    with pytest.raises(moeq.UnsupportedError, match=r"'cuda' cannot be used: .*(driver|device)"):
        moeq.Context(device="cuda")


@pytest.mark.parametrize(
    ("shape", "strides", "usable"),
    [
        ((2, 3, 8), (30, 10, 1), True),
        ((1, 3, 1, 8), (0, 8, 5, 1), True),
        ((0, 8), (1, 7), True),
        ((2, 3, 8), (40, 10, 1), False),
        ((3, 8), (1, 3), False),
        ((3, 8), (0, 1), False),
    ],
)
def test_a_gpu_array_is_a_matrix_only_if_its_rows_are_evenly_spaced(shape, strides, usable):
    array = GpuArray(object(), 256, shape, strides, np.dtype(np.float32))
    if usable:
        assert isinstance(array.matrix("x"), moeq._core.GpuMatrix)
    else:
        with pytest.raises(ValueError, match="x is on a GPU"):
            array.matrix("x")
