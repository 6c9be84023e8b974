# `make demo` and `make test` each set up .venv first.
SUPPORTED = import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python3.10; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install -q
UV ?= $(or $(shell command -v uv),$(BIN)/uv)
OLDEST_PYTHON ?= 3.10
NEWEST_PYTHON ?= 3.13
HAS_PACKAGES = import accelerate, hydra, hypothesis, pytest, scipy, soundfile, wandb, xxhash

.PHONY: demo test test-all lint gpu-check smoke smoke-oldest smoke-newest

demo: .venv/.installed
	$(BIN)/python -m resilient.train +exp=tts faults=demo

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: .venv/.installed-dev build/deepspeed/.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal
	PYTHONPATH=build/deepspeed $(BIN)/python -m pytest -q tests/integrations/test_deepspeed.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A machine with GPUs may have no network. So if there is no .venv, a Python that has the packages is used as it is.
gpu-check:
	@if [ ! -e .venv/.installed-dev ] && $(PYTHON) -c '$(HAS_PACKAGES)' 2>/dev/null; then python=$(PYTHON); \
	else $(MAKE) -s .venv/.installed-dev || exit; python=$(BIN)/python; fi; \
	PYTHONPATH="$(CURDIR)" $$python -m tools.gpu_check $(ARGS)

# The tests marked `smoke`, on the oldest and on the newest Python and torch that pyproject.toml allows. Its other
# packages are as old or as new as fits together. uv finds or fetches the Pythons. Each venv takes about 6 GB in build/.
smoke: smoke-oldest smoke-newest

smoke-oldest: VERSION = $(OLDEST_PYTHON)
smoke-oldest: RESOLUTION = lowest-direct
smoke-newest: VERSION = $(NEWEST_PYTHON)
smoke-newest: RESOLUTION = highest
smoke-oldest smoke-newest: | $(UV)
	$(UV) venv -q --allow-existing --python $(VERSION) build/$@
	$(UV) pip install -q --python build/$@ --upgrade --resolution $(RESOLUTION) -e ".[dev,trl]"
	@build/$@/bin/python -c 'import platform, torch; print("Python", platform.python_version(), "torch", torch.__version__)'
	build/$@/bin/python -m pytest -q -m smoke $(ARGS)

$(BIN)/uv: | $(BIN)/python
	$(INSTALL) -c constraints.txt uv

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "Python 3.10 to 3.13 is needed; name one with make PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e ".[dev,examples,chronos]"
	touch $@ .venv/.installed

# Accelerate and transformers import DeepSpeed wherever they find it, which is slow. So only its own tests see it.
build/deepspeed/.installed: constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt --upgrade --no-deps --target $(@D) deepspeed einops hjson msgpack ninja py-cpuinfo
	touch $@
