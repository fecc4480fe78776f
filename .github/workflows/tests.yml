name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  versions:
    name: Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
        include:
          # The oldest Python also gets the oldest libraries that are supported.
          - python: "3.10"
            pins: pytest==8.0.0 numpy==1.26.0 cupy-cuda12x==13.6.0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install -e ".[cuda12,emulate,test]" ${{ matrix.pins }}
      - run: pytest -n auto

  # Lint, types, the sanitizers, the HTML page in a browser, and PyTorch.
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Two copies of PyTorch with NVIDIA's libraries need more disk than the runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
