PYTHON ?= python3.15
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt $(shell find csrc -type f)
# One thread per worker: idle OpenMP threads spin, and would slow the other workers.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
FAST_TESTS := \
	tests/data/test_inputs.py tests/data/test_splitting.py \
	tests/ops/test_docstrings.py tests/ops/test_topk.py tests/ops/test_cross_entropy.py \
	tests/models/test_batch.py tests/models/test_golden.py \
	tests/training/test_loop.py tests/training/test_calibration.py tests/training/test_settings.py \
	tests/product/test_recommend.py tests/product/test_filters.py tests/product/test_released.py

.PHONY: install demo test test-fast lint docs bench

install: .venv/installed

# Editable, so only a change to the compiled sources or the dependencies installs again.
.venv/installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/fastsess demo --out build/demo-model

test: install
	$(PYTEST)

test-fast: install
	$(PYTEST) $(FAST_TESTS) -k "not (triton or egdltp or gcsan or tagnn)"

# The second check rejects syntax that Python 3.12 on a GPU image cannot run.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff check --target-version py312 .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install
	$(BIN)/python docs/generate_settings.py

bench: install
	$(BIN)/python -m bench.report
	$(BIN)/python -m bench.training $(DATA)
