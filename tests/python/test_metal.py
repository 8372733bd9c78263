"""What the Metal emulation cannot see: the language's rules, and the command on top of it. tests/metal has the rest."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

SPACES = r"\b(device|constant|threadgroup|thread)\b"
FORBIDDEN = {
    "the C++ library": r"\bstd::|#include (?!<metal_stdlib>)",
    "a keyword that Metal lacks": r"\b(virtual|new|delete|goto|noexcept|try|catch|throw|typeid|dynamic_cast|register"
    r"|thread_local|double|long long|auto|static|extern)\b",
    "a double literal": r"(?<![\w.])\d+(\.\d*(e[-+]?\d+)?|e[-+]?\d+)(?![\w.])",
    "a lambda": r"[=(,]\s*\[[^\[\]]*\]\s*[({]",
    "a derived class": r"\b(struct|class) \w+ :",
    "a function pointer": r"\(\*\w*\)\(",
    "a variable outside the constant address space": r"^(?!constant |enum |using |namespace |#)\w[^(\n]*(=.*)?;$",
}


def as_metal_sees_it(source):
    source = re.sub(r"//.*", "", source)
    return re.sub(r"#ifdef __METAL_VERSION__\n(.*?)#else\n.*?#endif", r"\1", source, flags=re.S)


def broken_rules(source):
    """clang-format writes a declarator's * and & with no space before, and an operator with one."""
    found = [name for name, pattern in FORBIDDEN.items() if re.search(pattern, source, re.M)]
    declarators = re.findall(r"[\w ]*(?:<[^<>]*>)?(?<=[\w>])[*&]", source.replace("MOEQ_ON_GPU", "device"))
    return found + [f"no address space in {text.strip()}" for text in declarators if not re.search(SPACES, text)]


def compiler_errors(source, source_dir, folder):
    """As C++14 with address spaces, against only what the specification declares."""
    source = re.sub(r"^(constant .*) \[\[function_constant\(\d+\)\]\]", r"extern \1", source, flags=re.M)
    (folder / "kernels.cpp").write_text(re.sub(r"\[\[\w+(\(\d+\))?\]\]", "", source))
    flags = ["-std=c++14", "-nostdinc", "-pedantic-errors", "-Wall", "-Werror", "-Wdouble-promotion", "-Wvla"]
    command = [Path(sys.executable).with_name("clang-tidy"), "--quiet", folder / "kernels.cpp"]
    command += ["--config={Checks: '-*,misc-no-recursion', WarningsAsErrors: '*'}", "--", *flags]
    command += ["-D__METAL_VERSION__=300", "-isystem", source_dir / "tests/metal/specification"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr if done.returncode else ""


@pytest.fixture(scope="module")
def emulation_dir(build_dir):
    if "MOEQ_EMULATE_METAL:BOOL=ON" not in (build_dir / "CMakeCache.txt").read_text():
        pytest.skip("needs the build of `make test-emulated`")
    return build_dir


@pytest.fixture(scope="module")
def kernels(emulation_dir):
    return as_metal_sees_it((emulation_dir / "src/metal/kernels.metal").read_text())


def test_the_kernels_keep_to_the_specification(kernels, source_dir, tmp_path):
    assert "KERNEL(gemm" in kernels
    assert broken_rules(kernels) == []
    assert compiler_errors(kernels, source_dir, tmp_path) == ""


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("inline float f(const float* p) { return p[0]; }", "no address space"),
        ("inline void f(vec<half, 4>& v) { v[0] = 0; }", "no address space"),
        ("inline int f(int a) { return std::abs(a); }", "C++ library"),
        ("inline float f(float a) { return a * 0.5; }", "double literal"),
        ("struct A : B {\n};", "derived class"),
        ("inline int f() { return g([&](int a) { return a; }); }", "lambda"),
        ("const int kSize = 4;", "outside the constant"),
        ("inline int f(int a) { return a > 0 ? f(a - 1) : 0; }", "recursive"),
        ("inline void f(device float* p) { threadgroup float* q = p; q[0] = 0; }", "cannot initialize"),
        ("inline void f(constant int& a) { a = 1; }", "cannot assign"),
        ("inline int f(int a, uint b) { return metal::min(a, b); }", "ambiguous"),
        ("inline void f() { if constexpr (true) {} }", "C++17"),
    ],
)
def test_the_check_of_the_specification_notices(code, complaint, source_dir, tmp_path):
    source = f"#include <metal_stdlib>\n{code}\n"
    assert complaint in (" ".join(broken_rules(source)) or compiler_errors(source, source_dir, tmp_path))


@pytest.fixture(scope="module")
def emulated(emulation_dir):
    program = emulation_dir / "tests/metal/moeq_on_emulated_metal"

    def run(*arguments, status=0):
        done = subprocess.run([program, *map(str, arguments), "--json"], capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    return run


def test_info_says_that_metal_has_not_run_on_hardware(cli, emulated, source_dir):
    assert "not yet run on Apple hardware" in cli("info").stdout
    assert "not yet run on Apple hardware" in " ".join((source_dir / "README.md").read_text().split())
    info = emulated("info")
    assert "metal" in info["devices"]
    assert all(format["devices"]["metal"] for format in info["formats"])


def test_verify_runs_a_model_on_metal(emulated, model_file):
    checks = emulated("verify", model_file, "--device", "metal", "--tokens", 9)["checks"]
    assert {check["tolerance"] for check in checks} == {6e-3, 1e-5}
    assert max(check["rounded_error"] for check in checks) < 2e-4 < max(check["error"] for check in checks)


def test_another_tile_changes_the_plan_and_not_the_output(emulated, tmp_path):
    command = ["verify", "--device", "metal", "--format", "q4_0", "--precision", "f16", "--tokens", 9]
    emulated(*command, "--dump", tmp_path)
    assert emulated(*command, "--compare", tmp_path)["checks"][0]["differences"] == {}
    differences = emulated(*command, "--compare", tmp_path, "--tile", "8x32", status=1)["checks"][0]["differences"]
    assert "plan.slots" in differences
    assert "output" not in differences


def test_bench_times_each_stage_of_two_tiles(emulated, model_file):
    flags = ["--device", "metal", "--tokens", 9, "--seconds", 0, "--rounds", 1, "--tile", 8, "--against-tile", "16x32"]
    stages = emulated("bench", model_file, *flags)["results"][0]["stages"]
    assert list(stages) == ["route", "plan", "quantize", "gate_up", "down", "combine", "all"]
    assert all(stage["ms"] > 0 and stage["against_ms"] > 0 for stage in stages.values())
