#!/usr/bin/env bash
# Runs the kernels' tests on a build with AddressSanitizer and UBSan, then restores the usual build.
# It covers every CPU level and the emulated CUDA kernels. Needs Linux and GCC.
set -euo pipefail
cd "$(dirname "$0")/.."
install=(pip install -q --no-build-isolation --no-deps -e packages/cuda-tools)
trap '"${install[@]}"' EXIT
CUDA_TOOLS_CUDA=OFF "${install[@]}" -C build-dir=build/sanitize -C cmake.define.CUDA_TOOLS_SANITIZE=ON

# Python is not instrumented, so the runtime must be loaded first, with the C++ one that it wraps.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 pytest -q --capture=sys "${@:-packages}" tests/test_damaged_checkpoints.py
