# Every target sets up what it needs, in .venv.

PYTHON ?= python3
MODEL ?=
ARGS ?=

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# What an install builds from. Python files are not among them, as the install is editable.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find libs/kvbaton_engine/csrc -type f)

.PHONY: run test lint format protos clean

## Serve a model: make run [MODEL=name] [ARGS="-c examples/ngram.yaml"]
run: .venv/.installed
	$(BIN)/kvbaton serve $(if $(MODEL),"$(MODEL)") $(ARGS)

## Run the tests: make test [ARGS="tests/config -x"]
test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

## Regenerate the committed stubs after a change to protos/.
protos: .venv/.installed-dev
	$(BIN)/buf lint protos
	protos/generate.sh

clean:
	rm -rf .venv build dist

# torch goes in first and pinned: left to the resolver, it can bring gigabytes of CUDA libraries along.
.venv/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvbaton needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	@touch $@

.venv/.installed: .venv/.created $(BUILD_INPUTS)
	$(BIN)/pip install --editable .
	@touch $@

.venv/.installed-dev: .venv/.created $(BUILD_INPUTS)
	$(BIN)/pip install --editable '.[dev,xgrammar]'
	@touch $@ .venv/.installed
