#!/usr/bin/env bash
# Builds for this machine's GPU, tests, and benchmarks. It installs nothing: `make gpu-kit` gathers what a machine
# with no network lacks. Arguments go to bench/gpu.py. A step that fails or hangs loses only its own result, and all
# that is printed also goes to build/gpu/report.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
build=$PWD/build/gpu
tests=$build/tests/cuda/moeq_gpu_tests
export PYTHONPATH=$build/python:$PWD/gpu-kit/python PYTHONUNBUFFERED=1 MAKEFLAGS=--no-print-directory

mkdir -p "$build"
exec > >(tee "$build/report.txt") 2>&1

failed=()
# step NAME SECONDS COMMAND...
step() {
    printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
    timeout --kill-after 10 "${@:2}" || failed+=("$1")
}
# Runs a GoogleTest program in parts, side by side.
# shellcheck disable=SC2016
in_shards=(bash -c 'seq 0 7 | xargs -P 8 -I{} env GTEST_TOTAL_SHARDS=8 GTEST_SHARD_INDEX={} OMP_WAIT_POLICY=passive "$@"' -)
sanitizer=(compute-sanitizer --error-exitcode 1 --report-api-errors no --require-cuda-init no --tool)

nvidia-smi --query-gpu=name,driver_version --format=csv,noheader --id=0
capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0 | tr -d .)
case $capability in
90) architecture=90a ;;
12?) architecture=120f ;;
*) architecture=$capability ;;
esac

echo "Building for sm_$architecture"
cmake -S . -B "$build" --log-level=WARNING -DMOEQ_NUMA=OFF -DMOEQ_CUDA=ON -DMOEQ_CUDA_ARCHITECTURES="$architecture" \
    -DMOEQ_BUILD_TESTS=ON -DMOEQ_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(command -v "$python")" \
    -DCMAKE_PREFIX_PATH="$PWD/gpu-kit/usr" -DCMAKE_RULE_MESSAGES=OFF
cmake --build "$build" -j "$(nproc)" --target moeq_cli moeq_gpu_tests _core

step "moeq verify" 300 "$build/moeq" verify --device cuda
step "C++ tests" 600 "${in_shards[@]}" "$tests" --gtest_brief=1
step "Python tests" 300 env MOEQ_BUILD_DIR="$build" "$python" -m pytest -q tests/cuda
step memcheck 900 "${in_shards[@]}" "${sanitizer[@]}" memcheck "$tests" --gtest_brief=1 \
    --gtest_filter='*Products*:*Decoding*:*Routing*:*Stages*:*AnyDivision*:*WholeBlock*:*Activat*'
step racecheck 900 "${in_shards[@]}" "${sanitizer[@]}" racecheck "$tests" --gtest_brief=1 \
    --gtest_filter='*Layers.AreAccurateInEveryPrecision*:*TakeAnyNumber*:*WholeBlock*:*ThePlan*'
step "Layers' speed" 900 "$python" bench/gpu.py --moeq "$build/moeq" "$@"
step "Hybrid layers' speed" 300 "$python" bench/hybrid.py

if ((${#failed[@]} != 0)); then
    printf '\nFailed: %s' "${failed[@]}"
    echo
    exit 1
fi
printf '\nPassed\n'
