# Each target sets up what it needs, in .venv. PYTHON must be 3.10 or later.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/pytest -q --durations=10
WORKERS ?= 2

.PHONY: demo test test-all test-extended test-envs test-gpu lint

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# 124 is whyhang's status when it has stopped a hang.
demo: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/whyhang run --on-hang stop -- $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 3 examples/train.py; test $$? -eq 124

test: .venv/installed
	$(PYTEST) -n $(WORKERS)

test-envs: .venv/installed
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/build-envs

test-all: test test-extended

test-extended: test-envs
	$(PYTEST) -n $(WORKERS) --dist loadfile -m extended

# GPU_PYTHON is an interpreter that has a CUDA build of torch, whyhang and pytest.
test-gpu: $(if $(GPU_PYTHON),,.venv/installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -v -rs -m gpu tests/gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
