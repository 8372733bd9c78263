#!/usr/bin/env bash
# On a Mac with Xcode's command-line tools and Homebrew: builds with Metal, tests, verifies and benchmarks.
# With ALLOW_NO_GPU=1, a Mac that cannot run the kernels, such as a virtual one, stops short with a warning.
set -euo pipefail
cd "$(dirname "$0")/.."
build=build/metal

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

if [ "$(uname -sm)" != "Darwin arm64" ]; then
    echo "This needs a Mac with Apple silicon. Elsewhere, make test-emulated runs the kernels in an emulation." >&2
    exit 2
fi

step "Building"
for formula in cli11 cmake fmt googletest libomp ninja nlohmann-json; do
    brew list --versions "$formula" >/dev/null || brew install "$formula"
done
cmake -S . -B $build -G Ninja -DMOEQ_METAL=ON -DMOEQ_BUILD_TESTS=ON -DOpenMP_ROOT="$(brew --prefix libomp)"
cmake --build $build --target moeq_cli moeq_metal_tests
$build/moeq info | sed '/^$/,$d'

step "Compiling the kernels ahead of time"
if xcrun -sdk macosx metal --version >/dev/null 2>&1; then
    xcrun -sdk macosx metal -std=metal3.0 -fno-fast-math -c $build/src/metal/kernels.metal -o $build/kernels.air
elif [ -n "${ALLOW_NO_GPU:-}" ]; then
    echo "With ALLOW_NO_GPU nothing else may check the kernels, so Xcode's Metal toolchain is needed." >&2
    exit 1
else
    echo "Skipped: that needs all of Xcode. The library compiles them itself."
fi

step "Verifying and timing the CPU"
$build/moeq verify | tail -n 1
$build/moeq bench

if [ -n "${ALLOW_NO_GPU:-}" ] && ! $build/moeq info | grep '^devices.*metal' >/dev/null; then
    echo "::warning::No kernel has run on Metal: this Mac has no GPU of the Apple 7 family."
    exit 0
fi

step "Testing, with Metal's own checks of calls and of memory accesses"
failed=0 # so that one run shows all that is wrong
MTL_DEBUG_LAYER=1 MTL_SHADER_VALIDATION=1 $build/moeq verify --device metal --format q4_k,fp8_block || failed=1
$build/tests/metal/moeq_metal_tests --gtest_brief=1 || failed=1
$build/moeq verify --device metal || failed=1

step "Benchmarking"
$build/moeq bench --device metal
$build/moeq bench --device metal --shape fine-grained --tokens 1,256,2048
for tile in 16x64 64x64 32x32 32x128; do
    $build/moeq bench --device metal --tokens 64,512 --against-tile $tile
done
if [ $failed = 0 ]; then step "Passed"; else step "FAILED: see the tests above"; fi
exit $failed
