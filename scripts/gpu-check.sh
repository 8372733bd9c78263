#!/usr/bin/env bash
# Builds for this machine's GPU, tests, and benchmarks. It installs nothing: `make gpu-kit` gathers what a machine
# with no network lacks. Arguments go to bench/gpu.py.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
build=$PWD/build/gpu
tests=$build/tests/cuda/moeq_gpu_tests
export PYTHONPATH=$build/python:$PWD/gpu-kit/python PYTHONUNBUFFERED=1 MAKEFLAGS=--no-print-directory

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0 | tr -d .)
case $capability in
90) architecture=90a ;;
12?) architecture=120f ;;
*) architecture=$capability ;;
esac

step "Building for sm_$architecture"
cmake -S . -B "$build" --log-level=WARNING -DMOEQ_NUMA=OFF -DMOEQ_CUDA=ON -DMOEQ_CUDA_ARCHITECTURES="$architecture" \
    -DMOEQ_BUILD_TESTS=ON -DMOEQ_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(command -v "$python")" \
    -DCMAKE_PREFIX_PATH="$PWD/gpu-kit/usr" -DCMAKE_RULE_MESSAGES=OFF
cmake --build "$build" -j "$(nproc)" --target moeq_cli moeq_gpu_tests _core

step "Testing"
"$build/moeq" verify --device cuda | tail -n 1
seq 0 5 | xargs -P 6 -I{} env GTEST_TOTAL_SHARDS=6 GTEST_SHARD_INDEX={} "$tests" --gtest_brief=1
"$python" -m pytest -q tests/cuda

step "Testing under compute-sanitizer"
sanitize() { compute-sanitizer --error-exitcode 1 --report-api-errors no --tool "$1" "$tests" --gtest_brief=1 --gtest_filter="$2"; }
sanitize memcheck '*Products*:*Decoding*:*Routing*:*Stages*:*AnyDivision*:*WholeBlock*:*Activation*' &
memcheck=$!
sanitize racecheck '*Layers.AreAccurateInEveryPrecision*:*TakeAnyNumber*:*WholeBlock*:*ThePlan*'
wait $memcheck

step "Benchmarking"
"$python" bench/gpu.py --moeq "$build/moeq" "$@"
echo
"$python" bench/hybrid.py
step "Passed"
