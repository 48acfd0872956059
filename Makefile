PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
SOURCES := core/src $(wildcard plugins/*/src)

.PHONY: test lint format demo bench

$(READY): constraints.txt requirements-dev.txt core/pyproject.toml $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -r requirements-dev.txt
	touch $@

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadgroup $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES)
	$(BIN)/lint-imports --no-cache --no-logo

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

demo: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)
