PYTHON ?= python3
STACK ?= current
ifeq ($(STACK),current)
VENV := .venv
LOCK := requirements.lock
else ifeq ($(STACK),pinned)
VENV := .venv-pinned
LOCK := requirements-pinned.lock
else
$(error STACK is current or pinned, not $(STACK))
endif
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
UV_VERSION := 0.13.15
COMPILE := $(BIN)/uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.11 --no-header --no-annotate

.PHONY: setup prune test test-slow test-stacks gpu-check wheels lint lock

setup: $(VENV)/.installed

$(VENV)/bin/uv:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 13) else "composer-ext needs Python 3.11 or 3.12: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==$(UV_VERSION)

# Compiled bytecode halves the start-up time of every rank. A lock file is complete, and may overrule upper bounds.
$(VENV)/.installed: $(LOCK) pyproject.toml | $(VENV)/bin/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --exact --no-deps --requirement $(LOCK) --editable . uv==$(UV_VERSION)
	touch $@

prune: setup
	$(BIN)/composer train.py yamls/prune.yaml

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --cache-dir .mypy_cache/$(STACK)
	$(BIN)/lint-imports

test: lint
	$(PYTEST) -m "not slow and not both_stacks"

# The slow tests run llama.cpp's programs: those on the PATH, or else conda-forge's, if micromamba is there.
.llama-cpp:
	if command -v micromamba; then micromamba create --quiet --yes --prefix $(CURDIR)/$@ --override-channels --channel conda-forge 'llama.cpp=*=cpu*'; fi

test-slow test-stacks: export PATH := $(PATH):$(CURDIR)/.llama-cpp/bin

test-slow: setup .llama-cpp
	$(PYTEST) -m "slow and not both_stacks"

test-stacks: .llama-cpp
	$(MAKE) setup STACK=pinned
	$(MAKE) setup STACK=current
	$(PYTEST:$(VENV)/%=.venv/%) -m both_stacks
	$(PYTEST:$(VENV)/%=.venv-pinned/%) -m "slow and (each_stack or pinned)"

wheels: | $(VENV)/bin/uv
	$(BIN)/python scripts/wheels.py wheels

# A host with its own torch adds the wheels to that, in a folder here. Any other machine uses the stack's environment.
ifneq ($(and $(wildcard wheels/*.whl),$(shell $(PYTHON) -c 'import importlib.util as u; print(u.find_spec("torch") or "")')),)
gpu-check:
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .wheels-site wheels/*.whl
	PYTHONPATH=.:.wheels-site $(PYTHON) -m benchmarks.gpu_check
else
gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check
endif

lock: | $(VENV)/bin/uv
	$(COMPILE) --override stacks/current-overrides.txt --output-file requirements.lock
	$(COMPILE) --output-file requirements-pinned.lock
