PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --constraint constraints.txt --editable
# The tests' Hub is on loopback, so the user's Hub timeout does not apply.
OFFLINE_PYTEST = HF_HUB_OFFLINE=1 HF_HUB_ETAG_TIMEOUT=10 OMP_NUM_THREADS=1 $(BIN)/python -m pytest \
  --numprocesses auto --maxprocesses 4 --dist worksteal

# These marker files are named after the interpreter and the requirements, so a change of either installs again.
PYTHON_VERSION := $(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
INSTALLED := $(VENV)/installed-$(PYTHON_VERSION)-$(firstword $(shell cat setup.cfg constraints.txt | cksum))

.PHONY: demo test test-slow test-weights test-install lint environment

demo: $(INSTALLED).base
	$(BIN)/python examples/demo.py

test: $(INSTALLED).dev
	$(OFFLINE_PYTEST)

test-slow: $(INSTALLED).dev
	$(OFFLINE_PYTEST) -m slow

test-weights: $(INSTALLED).dev
	$(BIN)/python -m pytest -m weights

test-install: $(INSTALLED).dev
	$(BIN)/python -m pytest -m install

lint: $(INSTALLED).dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Creates the environment, or rebuilds one that another Python made. A directory of other files is never cleared.
environment:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
	  { echo "qavit-hf needs Python 3.14 or newer, and $(PYTHON) is '$(PYTHON_VERSION)'. Run: make PYTHON=python3.14 $(MAKECMDGOALS)"; exit 1; }
	@test -f $(VENV)/pyvenv.cfg || test -z "$$(ls -A $(VENV) 2>/dev/null)" || \
	  { echo "$(VENV) is not a virtual environment. Set VENV to another directory."; exit 1; }
	@$(BIN)/python -m pip --version 2>/dev/null | grep -qF "(python $(basename $(PYTHON_VERSION)))" || \
	  { echo "Creating $(VENV) with Python $(PYTHON_VERSION)"; $(PYTHON) -m venv --clear $(VENV); }

$(INSTALLED).base: | environment
	rm -f $(filter-out $(INSTALLED).%,$(wildcard $(VENV)/installed-*))
	$(INSTALL) .
	touch $@

$(INSTALLED).dev: | environment
	rm -f $(VENV)/installed-*
	$(INSTALL) ".[dev]"
	touch $@ $(INSTALLED).base
