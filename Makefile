# Each target sets up what it needs, in .venv. PYTHON must be 3.10 or later.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/pytest -q --durations=10
WORKERS ?= 2
SEEDS ?= 0-1999
# The tests that start jobs worth keeping.
RECORDED := tests/causes tests/commands tests/generated tests/nccl tests/stacks tests/logs/test_real_torch.py \
	tests/cluster/test_one_answer.py

.PHONY: answers corpus demo test test-fast test-all test-extended test-envs test-generated test-gpu lint

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# 124 is whyhang's status when it has stopped a hang.
demo: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/whyhang run --on-hang stop -- $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 3 examples/train.py; test $$? -eq 124

# These jobs mostly wait, so one more of them fits.
test: .venv/installed
	$(PYTEST) -n $$(($(WORKERS) + 1))

test-fast: .venv/installed
	$(BIN)/pytest -q -n $(WORKERS) tests/corpus tests/analysis tests/logs/test_formats.py

corpus: test-envs
	rm -rf tests/corpus/cases
	$(PYTEST) -n $(WORKERS) -m 'not gpu' --record-corpus $(RECORDED)
	$(MAKE) answers

answers: .venv/installed
	$(BIN)/python tests/corpus/saved.py

test-envs: .venv/installed
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/build-envs

test-all: test test-extended

test-extended: test-envs
	$(PYTEST) -n $$(($(WORKERS) + 1)) --dist loadfile -m extended

test-generated: .venv/installed
	$(PYTEST) -n $$((2 * $(WORKERS))) -m 'not gpu' --seeds $(SEEDS) tests/generated -k test_a_seeded_job

# GPU_PYTHON is an interpreter that has a CUDA build of torch, whyhang and pytest.
test-gpu: $(if $(GPU_PYTHON),,.venv/installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -v -rs -m gpu tests/gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
