PYTHON ?= python3
BIN = .venv/bin
INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Twice the cores of a small machine, since the tests often wait for other processes.
PYTEST = $(BIN)/pytest -q -n 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test integration lint compiled

demo: .venv-demo/installed
	.venv-demo/bin/batchwell demo

test: .venv/installed compiled
	$(PYTEST) -m "not slow"

# Also needs nginx, chromium, prometheus and micromamba on PATH.
integration: .venv/integration .venv/programs/bin/weed compiled
	$(PYTEST) -m slow
	$(PYTEST) -n 2 tests/integration

# The tests start hundreds of processes. Where Python may write no bytecode, each would compile the source again.
compiled: .venv/installed
	$(BIN)/python -m compileall -q client workers service

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	touch $@

# The install tests take their packages from .venv/wheels, so that no test needs a network.
.venv/integration: .venv/installed
	$(BIN)/python $(INSTALL) --editable ".[integration]"
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --constraint constraints.txt --dest .venv/wheels . hatchling
	touch $@

.venv/programs/bin/weed: | .venv/installed
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/programs" --channel conda-forge seaweedfs=4.18 docker-compose
