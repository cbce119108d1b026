PYTHON ?= python3
BIN := .venv/bin

# Only the modules in use are compiled, on their first import; so that work must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs gallery benchmark gpu

demo: .venv/ready
	$(BIN)/python tutorials/elevation_map.py

# One thread for each test process, or their thread pools fight over the cores.
test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/mkdocs build --strict

gallery: .venv/ready
	$(BIN)/python docs/gallery.py

benchmark: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

gpu: .venv/ready
	$(BIN)/python -m pytest --device cuda tests/backends/test_conformance.py tests/runtime/test_devices.py
	$(BIN)/python -m benchmarks --device cuda maps flights

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
