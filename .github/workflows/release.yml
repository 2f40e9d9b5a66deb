# Builds the archives and the wheels for a tag, and keeps them with the workflow's run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    strategy:
      fail-fast: false
      matrix:
        # The oldest of each, since a binary needs the system libraries that it was built with, or later ones.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-14]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup default 1.95
      - run: cargo test --locked --release --test reference
      - run: scripts/package dist
      - name: Train from the wheel
        run: |
          python -m venv "$RUNNER_TEMP/env"
          "$RUNNER_TEMP/env/bin/pip" install dist/*.whl
          "$RUNNER_TEMP/env/bin/python" tests/python/from_a_notebook.py tests/data/reference/models/llama "$RUNNER_TEMP/runs"
      - uses: actions/upload-artifact@v4
        with:
          name: rlhf-${{ matrix.os }}
          path: dist

  cuda:
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: scripts/cuda wheel dist
      - uses: actions/upload-artifact@v4
        with:
          name: rlhf-cuda
          path: dist
