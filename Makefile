PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
# Without --no-compile, pip spends most of its time compiling modules that are never imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test quick gpu format docs

demo: .venv/installed-for-demo
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mkdocs build --quiet
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 tests/device
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

quick: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile -m quick

# The device tests and the step benchmark on a real DEVICE. OPTIONS go to the benchmark.
gpu: .venv/installed
	@$(BIN)/python benchmarks/gpu.py --device $(DEVICE) --check
	TEST_DEVICE=$(DEVICE) CUBLAS_WORKSPACE_CONFIG=:4096:8 $(BIN)/pytest -q tests/device
	$(BIN)/python benchmarks/gpu.py --device $(DEVICE) $(OPTIONS)

docs: .venv/installed
	$(BIN)/mkdocs serve

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed-for-demo: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) ".[sklearn]"
	touch $@

.venv/installed: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) ".[dev]"
	touch $@
