#!/usr/bin/env bash
# Builds cuda-tools for this machine's GPU, prints the GPU benchmarks, and runs the CUDA tests, also
# under compute-sanitizer. Needs no hatch and no network: only nvcc, CMake, and a Python with
# torch, numpy, pytest, pytest-xdist, safetensors, scikit-build-core, nanobind and nanobind-backend.
# Hosted GPU images lag behind, so it takes what they have, down to Python 3.12 and PyTorch 2.11.
set -euo pipefail
cd "$(dirname "$0")/.."
out=build/gpu cores=$(nproc)
python -c 'import torch; assert torch.cuda.is_available(), "PyTorch sees no GPU"'

CUDA_TOOLS_CUDA=ON CUDA_TOOLS_ARCHITECTURES=native CUDA_TOOLS_EMULATION=OFF \
  python -m pip install -q --no-index --no-build-isolation --no-deps --upgrade --target $out/site \
  --ignore-requires-python -C wheel.py-api=cp312 -C build-dir="$PWD/$out/cmake" packages/cuda-tools
PYTHONPATH=$(printf "$PWD/%s:" $out/site packages/{comm-compressors,kfac-dist,lkf,micro-adam,sparse-mfac}/src)${PYTHONPATH:-}
export PYTHONPATH PYTHONUNBUFFERED=1 OMP_NUM_THREADS=2
echo "== built after $SECONDS s"

status=0
python -m benchmarks micro-adam eight-bit blocks mfac lkf codecs kfac galore sweep-options \
  --device cuda --models gpt2 --rounds 7 || status=1
echo "== benchmarked after $SECONDS s"

# Four runs of pytest share the cores.
pytest=(python -m pytest -q -m gpu -n $(((cores + 3) / 4)) -p no:cacheprovider --tb=short)
declare -A jobs
python -m cuda_tools >$out/report.log 2>&1 &
jobs[report]=$!
"${pytest[@]}" packages/*/tests tests >$out/tests.log 2>&1 &
jobs[tests]=$!
# Without PyTorch's caching allocator, each tensor has bounds of its own.
for tool in memcheck racecheck synccheck; do
  chosen="not full_gpu"
  # Damaged rows repeat an offset. Their sums then race, though within bounds.
  [[ $tool != racecheck ]] || chosen+=" and not damage"
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $tool --error-exitcode 1 \
    --kernel-name kns=cuda_tools "${pytest[@]}" -k "$chosen" packages/cuda-tools/tests \
    >$out/$tool.log 2>&1 &
  jobs[$tool]=$!
done
for job in report tests memcheck racecheck synccheck; do
  if wait "${jobs[$job]}"; then lines=2; else lines=40 status=1; fi
  echo "== $job, after $SECONDS s ($out/$job.log)"
  tail -n $lines "$out/$job.log"
done
exit $status
