PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt
SOURCES := core/src $(wildcard plugins/*/src) examples/uniform-diffusion
KEYWORDS := $(wildcard core/src/*/keywords.py plugins/*/src/*/keywords.py)

# Or each process that a test starts would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow test-clients test-newest test-oldest lint format docs dist wheel-check demo bench gpu-check

# pip brings PyTorch, so that its settings choose the build. uv brings the rest, several times as fast.
$(READY): constraints.txt requirements-dev.txt core/pyproject.toml $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --no-deps -c constraints.txt torch uv
	$(INSTALL) -r requirements-dev.txt
	touch $@

# Apart from the other packages, since PyTorch would import it in every test. Its interpreter needs no GPU.
.venv/triton: $(READY)
	if [ "$$(uname)" = Linux ]; then $(INSTALL) --no-deps --target $@ triton; fi
	mkdir -p $@ && touch $@

# Tests compare what `auto` picks with float32 on the CPU. gpu-check runs those that need a GPU.
test test-slow test-newest test-oldest: export CUDA_VISIBLE_DEVICES =

test: $(READY) .venv/triton
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow' $(TESTS)

test-slow: $(READY) .venv/triton
	$(BIN)/pytest -q -n 2 --dist loadgroup -m slow

# Agent libraries against a server. They are large, and the model that they talk to takes minutes to tune.
CLIENTS := .venv/clients
test-clients: $(READY)
	$(INSTALL) --target $(CLIENTS) openai-agents 'pydantic-ai-slim[openai]' langchain langchain-openai
	$(BIN)/python examples/weather_calls.py runs/weather.jsonl
	test -f runs/weather/adapter_config.json || $(BIN)/lora-kit train HuggingFaceTB/SmolLM2-135M-Instruct \
		--data runs/weather.jsonl --output runs/weather --steps 24 --batch-size 4 --lr 1e-3 --overwrite
	TUNED=runs/weather PYTHONPATH=$(CLIENTS) $(BIN)/pytest -q -rP --show-capture=stdout tests/clients/check_clients.py

# On the newest release of everything, in an environment of its own. That is gigabytes.
NEWEST ?= .venv/newest
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet uv
	$(NEWEST)/bin/uv pip install --quiet --upgrade --python $(NEWEST)/bin/python -r requirements-dev.txt
	$(NEWEST)/bin/pytest -q -n 2 --dist loadgroup -m 'not slow' $(TESTS)

# On the oldest release of each that our packages allow. The test tools keep their usual versions.
OLDEST ?= .venv/oldest
test-oldest: $(READY)
	$(PYTHON) -m venv $(OLDEST)
	grep -ohE '"[a-zA-Z][a-zA-Z0-9_-]*>=[0-9.]+"' core/pyproject.toml plugins/*/pyproject.toml | tr -d '"' \
		| grep -vE '^(lora-kit|hatchling|flash-attn)' | sed 's/>=/==/' | sort -u > $(OLDEST)/oldest.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST)/bin/python -c $(OLDEST)/oldest.txt -r requirements-dev.txt
	$(OLDEST)/bin/pytest -q -n 2 --dist loadgroup -m 'not slow' $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES) tests/typed_program.py
	PYTHONPATH=examples/uniform-diffusion:tests $(BIN)/lint-imports --no-cache --no-logo

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(READY)
	$(BIN)/python docs/write_keywords.py
	$(BIN)/ruff check --quiet --fix --select I $(KEYWORDS) && $(BIN)/ruff format --quiet $(KEYWORDS)
	$(BIN)/python docs/write_commands.py
	$(BIN)/python docs/write_reference.py

dist: $(READY)
	rm -rf dist
	for package in core plugins/*; do $(BIN)/python -m build --quiet --no-isolation --outdir dist $$package || exit 1; done

wheel-check: dist
	PYTHON="$(PYTHON)" .ci/wheels

demo: $(READY)
	PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/demo.sh

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(CHECK)

bench: $(READY)
	$(BIN)/python -m benchmarks $(BENCH)
