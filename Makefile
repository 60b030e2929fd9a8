PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo

.PHONY: demo test lint gpu-check

demo: .venv/installed $(DEMO)/shapes/data.yaml
	$(BIN)/python train.py --data $(DEMO)/shapes --img-size 256 --epochs 16 --project $(DEMO) --name train --exist-ok
	$(BIN)/python export.py --weights $(DEMO)/train/weights/best.pt --fuse
	$(BIN)/python val.py --weights $(DEMO)/train/weights/best.pt --data $(DEMO)/shapes --project $(DEMO) --name val --exist-ok

test: .venv/installed-dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

gpu-check: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(DEMO)/shapes/data.yaml: | .venv/installed
	rm -rf $(DEMO)/shapes
	$(BIN)/python -m repyolo.shapes $(DEMO)/shapes

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps "trackers>=2.6"
	touch $@ .venv/installed
