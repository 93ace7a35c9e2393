# Python 3.11 is preferred: the vendor's Ascend tools have no build for a later one.
PYTHON ?= $(shell python3.11 -V >/dev/null 2>&1 && echo python3.11 || echo python3)
BIN := .venv/bin

.PHONY: setup tune test test-all lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt measure/ascend/tools.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m measure.ascend.tools || echo "Going on without them: Ascend kernels will be predicted only."
	touch $@

# Triton stays off the environment's path, where torch would import it beside TVM. Tests add it.
.venv/triton: constraints.txt | .venv/installed
	rm -rf $@ $@-partial
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --no-deps --target $@-partial triton
	mv $@-partial $@

tune: setup
	$(BIN)/python -m tuner.tune --workload conv2d --target cpu --time 15
	$(BIN)/python -m tuner.tune --workload conv2d --target ascend --time 20

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint .venv/triton
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test-all: lint .venv/triton
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --all
