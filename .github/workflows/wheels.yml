name: Native wheels

on:
  pull_request:
    paths: [packages/cuda-tools/**, .github/workflows/wheels.yml]
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        # Both x86-64 wheels have one file name, so only those named dist-* are published. CUDA 12
        # code runs under CUDA 13's drivers too.
        include:
          - { name: dist-linux-cuda12, runner: ubuntu-24.04, cuda: "12_9" }
          - { name: linux-cuda13, runner: ubuntu-24.04, cuda: "13_1" }
          - { name: dist-linux-arm, runner: ubuntu-24.04-arm }
          - { name: dist-macos, runner: macos-15 }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: pipx run "cibuildwheel>=4,<5" packages/cuda-tools
        env:
          CIBW_MANYLINUX_X86_64_IMAGE: quay.io/manylinux_cuda/manylinux_2_28_x86_64_cuda${{ matrix.cuda }}
          CIBW_ENVIRONMENT_LINUX: CUDA_TOOLS_CUDA=${{ matrix.cuda && 'ON' || 'OFF' }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: wheelhouse/*.whl
          if-no-files-found: error
