"""One binary for every CPU: what the objects hold, and what older processors make of it."""

import json
import platform
import re
import shutil
import subprocess

import pytest

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="checks x86 instructions")
INSTRUCTIONS = {
    "avx2": "vpmaddubsw",
    "avx512": "vpmaddubsw",
    "avx512_vnni": "vpdpbusd",
    "avx512_bf16": "vdpbf16ps",
    "avx512_gather": "vpgatherdd",
}


def exported(path, *flags):
    """The names of the functions."""
    lines = subprocess.check_output(["nm", "--defined-only", "--extern-only", "--demangle", *flags, path], text=True)
    return [line.split(maxsplit=2)[2] for line in lines.splitlines() if line.split()[1] in "TW"]


@x86_only
def test_a_path_shares_no_code_and_baseline_code_has_no_avx(build_dir):
    """The linker keeps one copy of a shared inline function, and it might be the AVX-512 one."""
    seen = set()
    for path in (build_dir / "src").rglob("*.o"):
        code = subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", path], text=True)
        name = path.name.removesuffix(".cpp.o")
        if name in INSTRUCTIONS:
            seen.add(name)
            assert exported(path) == []
            assert INSTRUCTIONS[name] in code
            assert ("%zmm" in code) == name.startswith("avx512")
            assert name.startswith("avx512_") or not re.search("vpdpbusd|vdpbf16ps|vperm(i2|t2)?b", code)
        else:
            assert not re.search(r"\tv\w+ +\S*%[xyz]mm", code), path
    assert seen == set(INSTRUCTIONS)


@x86_only
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "isas"), [("Haswell", ["avx2", "portable"]), ("core2duo", ["portable"])])
def test_an_older_cpu_gets_right_results_on_a_lower_path(cli, cpu, isas):
    emulator = ["qemu-x86_64", "-cpu", cpu]
    report = json.loads(cli("verify", "--json", "--tokens", 4, "--format", "q4_k,f16", before=emulator).stdout)
    assert sorted({check["isa"] for check in report["checks"]}) == isas
    assert "this CPU cannot run" in cli("verify", "--isa", "avx512", before=emulator, status=2).stderr


@pytest.mark.skipif(platform.system() != "Linux", reason="reads ELF")
def test_the_library_exports_the_whole_c_api_and_no_internals(build_dir, source_dir):
    symbols = exported(build_dir / "src/libmoeq.so", "--dynamic")
    declared = re.findall(r"^MOEQ_API .*?(moeq_\w+)\(", (source_dir / "include/moeq/moeq.h").read_text(), re.M)
    assert {name for name in symbols if name.startswith("moeq_")} == set(declared)
    assert [name for name in symbols if "moeq" not in name or re.match(r"std::|moeq::(cpu|gguf|format)::", name)] == []
