PYTHON ?= python3
BIN = .venv/bin
INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Twice the cores of a small machine, since the tests often wait for other processes.
PYTEST = $(BIN)/pytest -q -n 4 --dist loadfile --no-loadscope-reorder
LOWEST_TESTS = tests/unit $(foreach name,released released_project routes transports web,tests/system/test_$(name).py)

.PHONY: demo quick test integration dependencies lint reference compiled

demo: .venv-demo/installed
	.venv-demo/bin/batchwell demo

quick: .venv/installed compiled
	$(BIN)/pytest -q -n 2 tests/unit

test: .venv/installed compiled
	$(PYTEST) -m "not slow"

# Also needs nginx, chromium, firefox-esr, prometheus and micromamba on PATH.
integration: .venv/integration .venv/hub .venv/programs/bin/weed compiled
	$(PYTEST) -m slow
	$(PYTEST) -n 2 tests/integration

# That the base install needs no compiler anywhere, and that the lowest versions allowed work. It needs a package index.
dependencies: .venv/installed .venv/lowest/installed
	$(BIN)/python tools/dependencies.py wheels
	.venv/lowest/bin/pytest -q -n 2 --dist loadfile -m "not slow" $(LOWEST_TESTS)

# The tests start hundreds of processes. Where Python may write no bytecode, each would compile the source again.
compiled: .venv/installed
	$(BIN)/python -m compileall -q client workers service

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes docs/reference.md and config/batchwell.schema.json.
reference: .venv/installed
	$(BIN)/python tools/reference.py

.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) --editable .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --editable ".[dev]"
	touch $@

.venv/lowest/installed: .venv/installed
	$(PYTHON) -m venv --clear .venv/lowest
	$(BIN)/python tools/dependencies.py lowest > .venv/lowest/constraints.txt
	.venv/lowest/bin/pip install --quiet --disable-pip-version-check --constraint .venv/lowest/constraints.txt \
		--editable ".[audio,hdf5,images,tables,text,video]" \
		fsspec hypothesis jsonschema pytest-asyncio pytest-timeout pytest-xdist trustme websockets
	touch $@

# The install tests take their packages from .venv/wheels, so that no test needs a network.
.venv/integration: .venv/installed
	$(BIN)/python $(INSTALL) --editable ".[integration]"
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --constraint constraints.txt --dest .venv/wheels . hatchling
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --no-deps --target .venv/old-transformers \
		transformers==5.24.1
	touch $@

# Real tokenizers and a small model from the Hugging Face hub. The tests then read them with no network.
.venv/hub: tests/integration/hub.py | .venv/installed
	$(BIN)/python tests/integration/hub.py
	touch $@

.venv/programs/bin/weed: | .venv/installed
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/programs" --channel conda-forge seaweedfs=4.18 docker-compose geckodriver
