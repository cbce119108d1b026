PYTHON ?= python3
BIN := .venv/bin
# A worker takes whole files, whose tests share fits, in the order that tests/conftest.py gives.
WORKERS := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Only the modules in use are compiled, on their first import; so that work must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test oldest lint docs gallery benchmark suite ablation gpu

demo: .venv/ready
	$(BIN)/python tutorials/elevation_map.py

# One thread for each test process, or their thread pools fight over the cores. Huge pages, where
# there are any, make new arrays cheaper.
test: .venv/ready
	OMP_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m pytest $(WORKERS)

# The manual's examples, and the tests that lean hardest on a dependency. Old releases warn of each
# other's deprecations, so warnings are no errors here.
oldest: .venv-oldest/ready
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest $(WORKERS) \
		--override-ini filterwarnings= tests/test_examples.py::test_page tests/test_capabilities.py \
		tests/backends/test_gradients.py tests/backends/test_vecchia.py tests/bo/test_botorch.py \
		tests/bo/test_optuna.py tests/persistence/test_model_files.py tests/cli tests/data \
		tests/spatial tests/tables -k "not deployment"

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

suite: .venv/ready
	$(BIN)/python -m benchmarks.suite $(ARGS)

ablation: .venv/ready
	$(BIN)/python -m benchmarks.ablation $(ARGS)

gpu: .venv/ready
	$(BIN)/python -m pytest --device cuda tests/backends/test_conformance.py tests/runtime/test_devices.py
	$(BIN)/python -m benchmarks --device cuda maps flights

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# Every lower bound in pyproject.toml, as the exact version to install. The extra onnx needs a new torch.
.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	grep -v '^onnx' pyproject.toml | grep -oE '"[a-z-]+(\[[a-z,]+\])?>=[0-9.]+' \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' > .venv-oldest/lowest.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --constraint .venv-oldest/lowest.txt \
		--editable '.[bo,dask,geo]' polars pykrige pytest pytest-xdist
	touch $@
