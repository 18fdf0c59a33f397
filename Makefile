PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
SCANSHARD_TEST_DATA ?=
export SCANSHARD_TEST_DATA

.PHONY: help setup demo test lint format bench constraints

help: ## List the targets
	@grep -E '^[a-z0-9-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 18

setup: $(READY) ## Create .venv with the project, all extras and the development tools

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Scanshard needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[all,dev]'
	touch $@

demo: $(READY) ## Run the whole pipeline on synthetic data
	$(BIN)/scanshard demo

test: $(READY) ## Run the tests; SCANSHARD_TEST_DATA=DIR adds those on real data
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(READY) ## Check style, types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY) ## Fix style
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

bench: $(READY) ## Time Scanshard against the baselines; SCANSHARD_TEST_DATA=DIR uses real images
	$(BIN)/python -m benchmarks $(ARGS)

constraints: ## Pin any new dependency; ARGS=--upgrade moves all pins forward
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --python-version 3.11 --universal \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)
