PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PIP ?= $(@D)/bin/python -m pip

.PHONY: demo test test-all test-oldest lint docs benchmark reproduce

demo: $(VENV)/.package
	$(BIN)/python examples/darcy.py

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest -m "not slow" -o cache_dir=.venv-oldest/cache $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY)
	$(BIN)/zensical build --strict --clean

benchmark: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

reproduce: $(READY)
	$(BIN)/python -m benchmarks.reproduce $(ARGS)

# The package alone, without the tools that develop it.
$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable .
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	VIRTUAL_ENV=$(@D) $(PIP) install --editable '.[test,lint,docs,benchmark]'
	touch $@ $(VENV)/.package

# Each dependency is pinned to its floor.
.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' $< > .venv-oldest/floors.txt
	VIRTUAL_ENV=$(@D) $(PIP) install --constraint .venv-oldest/floors.txt --editable '.[test]'
	touch $@
