name: Release

on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    outputs:
      package: ${{ steps.tag.outputs.package }}
    steps:
      - uses: actions/checkout@v5
      - id: tag
        run: |
          package=$(python3 scripts/check_tag.py "$GITHUB_REF_NAME")
          echo "package=$package" >> "$GITHUB_OUTPUT"

  build:
    needs: check
    runs-on: ubuntu-24.04
    env:
      PACKAGE: ${{ needs.check.outputs.package }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.15
            3.14
      - run: ./run test -q "packages/$PACKAGE"
      - run: ./run dist:wheels "$PACKAGE"
      # The native wheels that are published come from cibuildwheel.
      - uses: actions/upload-artifact@v4
        with:
          name: dist-source
          path: |
            dist/*.tar.gz
            dist/*-none-any.whl
          if-no-files-found: error

  native:
    needs: check
    if: needs.check.outputs.package == 'cuda-tools'
    uses: ./.github/workflows/wheels.yml

  publish:
    needs: [check, build, native]
    if: ${{ !cancelled() && needs.build.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.native.result) }}
    runs-on: ubuntu-24.04
    environment: pypi-${{ needs.check.outputs.package }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
