name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.14"]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # the runner has no GPU, and little disk
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test
      - run: make lint
        if: matrix.python == '3.14'

  oldest-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      PIP_CONSTRAINT: oldest.txt
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: grep -E '^torch(vision)?>=' requirements.txt | sed 's/>=\([0-9.]*\).*/==\1.*/' > oldest.txt
      - run: make test

  main-job:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: python -m repyolo.shapes shapes
      - run: python train.py --data shapes --img-size 128 --epochs 3 --workers 1
      - run: python export.py --weights runs/train/exp/weights/best.pt --fuse
      - run: python val.py --weights runs/train/exp/weights/best.pt --data shapes
      - run: python detect.py --weights runs/train/exp/weights/best.onnx --source shapes/images/val
