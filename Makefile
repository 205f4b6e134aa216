# Each target sets up what it needs, in .venv. PYTHON must be 3.10 or later.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/pytest --durations=10
# Names each test as it starts and ends, counts them, and shows a failure at once.
PROGRESS := --verbose --instafail -o console_output_style=count
BUILD_ENVS := PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/build-envs
# The CUDA build of torch on which `make test` runs its NCCL jobs.
STANDIN_ENV := cuda-2.14
WORKERS ?= 2
# Live jobs mostly wait, so one more of them fits.
LIVE_JOBS ?= $$(($(WORKERS) + 1))
SEEDS ?= 0-1999
# The tests that start jobs worth keeping.
RECORDED := tests/causes tests/commands tests/generated tests/nccl tests/stacks tests/logs/test_real_torch.py \
	tests/cluster/test_one_answer.py tests/stragglers/test_real_jobs.py

.PHONY: answers bytecode corpus demo lint standin-env test test-all test-envs test-extended test-fast test-generated \
	test-gpu

# Without numpy, every rank warns as it imports torch.
.venv/installed-demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' numpy --editable .
	touch $@

.venv/installed: .venv/installed-demo
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/installed-extended: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev-extended]'
	touch $@

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' processes would compile whyhang again.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q src

standin-env:
	$(BUILD_ENVS) $(STANDIN_ENV)

# 124 is whyhang's status when it has stopped a hang.
demo: .venv/installed-demo
	OMP_NUM_THREADS=1 $(BIN)/whyhang run --on-hang stop -- $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node 3 examples/train.py; test $$? -eq 124

# The live jobs sit together in a few files, so a worker that runs out takes some from another.
test: bytecode standin-env
	$(PYTEST) -q -n $(LIVE_JOBS) --dist worksteal

# The two properties that diagnose each saved job ten times or more are left to `make test`.
test-fast: bytecode
	$(BIN)/pytest -q -n $(WORKERS) -p no:hypothesispytest tests/corpus tests/analysis tests/logs/test_formats.py \
		--ignore tests/corpus/test_less_evidence.py --ignore tests/corpus/test_renamed_variables.py

corpus: test-envs
	rm -rf tests/corpus/cases
	$(PYTEST) $(PROGRESS) -n $(WORKERS) -m 'not gpu' --record-corpus $(RECORDED)
	cd tests && $(BIN)/python -m corpus.watchdogs
	$(MAKE) answers

answers: .venv/installed
	$(BIN)/python tests/corpus/saved.py

test-envs: .venv/installed-extended bytecode
	$(BUILD_ENVS)

test-all: test-envs test test-extended

test-extended: test-envs
	$(PYTEST) $(PROGRESS) -n $(LIVE_JOBS) --dist loadfile -m 'extended and not gpu'

test-generated: .venv/installed-extended bytecode
	$(PYTEST) -q -n $$((2 * $(WORKERS))) -m 'not gpu' --seeds $(SEEDS) tests/generated -k test_a_seeded_job

# GPU_PYTHON is an interpreter that has a CUDA build of torch, whyhang and pytest.
test-gpu: $(if $(GPU_PYTHON),,.venv/installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -v -rs -m gpu tests/gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
