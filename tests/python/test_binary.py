"""One binary for every CPU: what the objects hold, and what older processors make of it."""

import json
import platform
import re
import shutil
import subprocess
import sys

import pytest

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="checks x86 instructions")

# For each path: what it must hold, and what the least processor that it runs on lacks.
AVX512 = r"%zmm|%k\d|mm(1[6-9]|[23]\d)"
X86_PATHS = {
    "avx2": (["vpmaddubsw"], AVX512 + "|vpdp|%tmm"),
    "avx2_attention": (["vpmaddwd", "vfmadd"], AVX512 + "|vpdp|%tmm"),
    "avx_vnni": ([r"\{vex\} vpdpbusd"], AVX512 + r"|\tvpdp|%tmm"),
    "avx512": (["vpmaddubsw.*%zmm"], r"vpdp|v\w+bf16|vperm(i2|t2)?b|%tmm"),
    "avx512_attention": (["vfmadd.*%zmm"], r"vpdp|v\w+bf16|vperm(i2|t2)?b|%tmm"),
    "avx512_vnni": (["vpdpbusd.*%zmm"], r"\{vex\}|v\w+bf16|vperm(i2|t2)?b|%tmm"),
    "avx512_vnni_attention": (["vpdpwssd.*%zmm"], r"\{vex\}|v\w+bf16|vperm(i2|t2)?b|%tmm"),
    "avx512_gather": (["vpgatherdd.*%zmm"], r"\{vex\}|v\w+bf16|vperm(i2|t2)?b|%tmm"),
    "avx512_bf16": (["vdpbf16ps.*%zmm"], r"\{vex\}|%tmm"),
    "amx": (["ldtilecfg", "tdpbssd", "tdpbf16ps", "sttilecfg"], r"\{vex\}"),
}
I8MM = r"\t(s|u|us)mmla|\t(us|su)dot"
ARM_PATHS = {
    "neon": (["smull", "fmla"], I8MM + r"|\t[su]dot"),
    "neon_attention": (["fmla"], I8MM + r"|\t[su]dot"),
    "neon_dot": (["sdot"], I8MM),
    "neon_i8mm": (["smmla"], r"\t(bf(dot|mmla)|ptrue)"),
}


@pytest.fixture
def arm_build(source_dir):
    if not (source_dir / "build/aarch64/tests/moeq_tests").exists():
        pytest.skip("needs the cross build of `make test-arm`")
    return source_dir / "build/aarch64"


def exported(path, *flags):
    """The names of the functions."""
    lines = subprocess.check_output(["nm", "--defined-only", "--extern-only", "--demangle", *flags, path], text=True)
    return [line.split(maxsplit=2)[2] for line in lines.splitlines() if line.split()[1] in "TW"]


def check_objects(build, objdump, paths, beyond_baseline):
    """The linker keeps one copy of a shared inline function, and it might be one that not every processor can run."""
    seen = set()
    for path in (build / "src").rglob("*.o"):
        listing = subprocess.check_output([objdump, "--disassemble", "--no-show-raw-insn", path], text=True)
        code = "\n".join(re.findall(r":(\t[^<#\n]*)", listing))
        name = path.name.removesuffix(".cpp.o")
        wanted, forbidden = paths.get(name, ([], beyond_baseline))
        assert [pattern for pattern in wanted if not re.search(pattern, code)] == [], path
        assert re.search(forbidden, code) is None, path
        if name in paths:
            seen.add(name)
            assert exported(path) == []
    assert seen == set(paths)


@x86_only
def test_x86_paths_hold_their_instructions_and_leak_none(build_dir):
    check_objects(build_dir, "objdump", X86_PATHS, r"\t(\{vex\} )?v\w+ +\S*%[xyz]mm|%tmm|tile")


def test_arm_paths_hold_their_instructions_and_leak_none(arm_build):
    check_objects(arm_build, "aarch64-linux-gnu-objdump", ARM_PATHS, ARM_PATHS["neon"][1])


@x86_only
def test_the_loops_of_unmeasured_paths_reach_their_ceilings_in_llvm_mca(source_dir, build_dir, arm_build):
    command = [sys.executable, source_dir / "bench/static_speed.py", build_dir, arm_build]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"| {name} |" in done.stdout for name in ("amx", "avx_vnni", "neon", "neon_dot", "neon_i8mm"))


def count_loops(source_dir, *arguments):
    command = [sys.executable, source_dir / "bench/loop_counts.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 3:
        pytest.skip(done.stdout.strip())
    return done


@x86_only
def test_no_hot_loop_has_gained_instructions_or_spills(source_dir, build_dir, arm_build):
    done = count_loops(source_dir, build_dir, arm_build)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > 300


def test_a_loop_that_has_gained_is_named(source_dir, arm_build, tmp_path):
    heading, *lines = (source_dir / "bench/loop_counts.txt").read_text().splitlines()
    longer, spilled, *rest = (line.split(maxsplit=2) for line in lines if " neon_dot " in line)
    longer[0], spilled[1] = str(int(longer[0]) * 9 // 10), str(int(spilled[1]) - 1)
    (tmp_path / "record").write_text("\n".join([heading, *map(" ".join, [longer, spilled, *rest])]))
    done = count_loops(source_dir, arm_build, "--against", tmp_path / "record")
    assert done.returncode == 1
    assert [line.partition(": ")[0] for line in done.stdout.splitlines() if ", from " in line] == [
        longer[2],
        spilled[2],
    ]


@pytest.mark.parametrize(
    ("cpu", "isas"),
    [("cortex-a53", ["neon"]), ("neoverse-n1", ["neon_dot", "neon"]), ("max", ["neon_i8mm", "neon_dot", "neon"])],
)
def test_an_arm_cpu_gets_the_paths_that_it_can_run(arm_build, cpu, isas):
    def tests(*arguments):
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, arm_build / "tests/moeq_tests"]
        return subprocess.check_output([*command, *arguments], text=True)

    assert list(dict.fromkeys(re.findall(r"/(neon\w*)", tests("--gtest_list_tests")))) == isas
    assert "[  PASSED  ] 1 test" in tests("--gtest_filter=Partitions.HoldOneCopy*")


@x86_only
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("cpu", "isas"), [("Haswell", ["avx2", "portable"]), ("core2duo", ["portable"])])
def test_an_older_cpu_gets_right_results_on_a_lower_path(cli, cpu, isas):
    emulator = ["qemu-x86_64", "-cpu", cpu]
    report = json.loads(cli("verify", "--json", "--tokens", 64, "--format", "q4_k,f16", before=emulator).stdout)
    assert sorted({check["isa"] for check in report["checks"]}) == isas
    assert "this CPU cannot run" in cli("verify", "--isa", "avx512", before=emulator, status=2).stderr


@pytest.mark.skipif(platform.system() != "Linux", reason="reads ELF")
def test_the_library_exports_the_whole_c_api_and_no_internals(build_dir, source_dir):
    symbols = exported(build_dir / "src/libmoeq.so", "--dynamic")
    declared = re.findall(r"^MOEQ_API .*?(moeq_\w+)\(", (source_dir / "include/moeq/moeq.h").read_text(), re.M)
    assert {name for name in symbols if name.startswith("moeq_")} == set(declared)
    inner = [name for name in symbols if "moeq" not in name or re.match(r"std::|moeq::(cpu|gguf|format)::", name)]
    # These are for the command and the Python module, and are marked MOEQ_TOOLS_API.
    names = {re.sub(r"^moeq::gguf::(\w+).*", r"\1", name) for name in inner}
    assert names == {"File", "open_headers", "read_outline"}
