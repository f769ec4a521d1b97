#!/usr/bin/env bash
# Builds an sdist of each package named, or of all, and a wheel from each sdist, into dist/.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- packages/*
rm -rf dist
for package in "$@"; do
  python -m build --quiet --outdir dist "packages/${package#packages/}"
done
for wheel in dist/*-linux_*.whl; do
  [ -e "$wheel" ] || continue
  # The kernels must use PyTorch's OpenMP runtime. A second one would fight it for the cores.
  auditwheel repair --exclude libgomp.so.1 --wheel-dir dist "$wheel"
  rm "$wheel"
done
twine check --strict dist/*
