name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        environment: [default, latest]
        folder:
          - packages/cuda-tools
          - packages/micro-adam
          - packages/sparse-mfac
          - packages/kfac-dist
          - packages/lkf
          - packages/comm-compressors
          - tests
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.15
            3.14
      - run: ./run ${{ matrix.environment }}:test -q ${{ matrix.folder }}

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: ./run lint
      - run: ./run docs

  install:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.14", torch: "torch==2.11.*" }
          - { python: "3.15", torch: "torch" }
    env:
      DIST_PYTHON: ${{ matrix.python }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: ./run dist:wheels
      - run: ./run dist:check --torch "${{ matrix.torch }}"
      - run: ./run dist:check --torch "${{ matrix.torch }}" --git "file://$PWD"
