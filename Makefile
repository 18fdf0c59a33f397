PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TARGETS ?= default dataflow tpu tpu-tensorflow serving
SCANSHARD_TEST_DATA ?=
export SCANSHARD_TEST_DATA

.PHONY: help setup demo docs test test-long test-slow test-containers test-floors test-tensorflow-tpu test-tpu-compile lint format bench image constraints

help: ## List the targets
	@grep -E '^[a-z0-9-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 18

setup: $(READY) ## Create .venv with the project, all extras and the development tools

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Scanshard needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[all,dev]'
	@# Kept apart, because JAX goes looking for a TPU wherever it finds libtpu.
	-$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(VENV)/libtpu $$(grep ^libtpu docker/tpu.txt)
	touch $@

demo: $(READY) ## Run the whole pipeline on synthetic data
	$(BIN)/scanshard demo

test: $(READY) ## Run the quick tests; SCANSHARD_TEST_DATA=DIR adds those on real data
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-long: $(READY) ## Run the rest of CI's tests: whole pipelines, several replicas, notebooks and the manual
	$(BIN)/pytest -n 2 -m 'long and not slow and not containers' $(ARGS)

# Kept apart, so that the other tests show that Scanshard needs no pandas.
$(VENV)/pandas: | $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ --no-deps 'pandas>=3,<4'

$(VENV)/torch: | $(READY)
	$(BIN)/python -m pip install --quiet --target $@ torch==2.13.0

# Kept apart, because it needs an older tokenizers than Scanshard does.
$(VENV)/transformers: | $(READY)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ transformers==5.27.1

test-slow: $(READY) $(VENV)/pandas $(VENV)/torch $(VENV)/transformers ## Run the tests that are too long for CI, some of which download from the Hugging Face Hub
	$(BIN)/pytest -n 2 -m 'slow and not containers and not tpu_compile' $(ARGS)

test-containers: $(READY) ## Build the images with podman, and run the pipeline in them
	$(BIN)/pytest -m containers tests/pipelines/test_containers.py $(ARGS)

test-tpu-compile: $(READY) ## Compile every family of models for three generations of TPU, and print their memory
	$(BIN)/pytest -s -m tpu_compile tests/pipelines/test_tpu_fit.py $(ARGS)

test-floors: $(READY) ## Run the quick tests on the oldest version of each dependency that pyproject.toml allows
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)-floors
	$(BIN)/uv pip install --quiet --python $(VENV)-floors/bin/python --resolution lowest-direct --editable '.[all]'
	$(BIN)/uv pip freeze --quiet --python $(VENV)-floors/bin/python --exclude-editable > $(VENV)-floors/floors.txt
	$(BIN)/uv pip install --quiet --python $(VENV)-floors/bin/python --constraint $(VENV)-floors/floors.txt --editable '.[all,dev]'
	$(VENV)-floors/bin/pytest -n 2 --dist loadfile $(ARGS)

test-tensorflow-tpu: $(READY) ## Run the training and reading tests on the TPU image's own packages, tensorflow-tpu among them
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-tpu
	$(BIN)/uv pip install --quiet --python $(VENV)-tpu/bin/python -r docker/tpu-tensorflow.txt \
		pytest pytest-xdist hypothesis gcp-storage-emulator psutil
	$(BIN)/uv pip install --quiet --python $(VENV)-tpu/bin/python --no-deps --editable .
	@# Without the variable, libtpu spends minutes asking for a metadata server.
	TPU_SKIP_MDS_QUERY=1 unshare --net --map-root-user $(VENV)-tpu/bin/python -m tests.loopback $(VENV)-tpu/bin/pytest -n 2 --dist loadfile \
		tests/training tests/models tests/tasks tests/feeding \
		tests/formats/records/test_alignment.py tests/shards/test_read_whole.py $(ARGS)

image: ## Build TARGETS, and with REGISTRY=... push them and print the lines for the config
	docker/build.sh "$(REGISTRY)" $(TARGETS)

lint: $(READY) ## Check style, types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY) ## Fix style
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

docs: $(READY) ## Write docs/reference.md from the code
	$(BIN)/python docs/reference.py

# Kept apart, because nothing but the benchmarks uses them.
$(VENV)/peers: | $(READY)
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm==1.0.22 transformers==5.27.1 nnunetv2==2.8.1

bench: $(READY) $(VENV)/peers ## Time Scanshard against the baselines; SCANSHARD_TEST_DATA=DIR uses real images
	$(BIN)/python -m benchmarks --peers $(VENV)/peers/bin/python $(ARGS)

constraints: ## Pin any new dependency; ARGS=--upgrade moves all pins forward
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --python-version 3.11 --universal \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)
	for target in tpu tpu-tensorflow gpu; do \
		$(BIN)/uv pip compile --quiet docker/$$target.in --python-version 3.11 --python-platform x86_64-manylinux_2_31 \
			--no-header --no-annotate --output-file docker/$$target.txt $(ARGS) || exit; \
	done
	@# A package holds its tokenizer, so nothing is fetched from the Hub.
	echo 'huggingface-hub; python_version < "3"' > $(VENV)/no-hub.txt
	for parts in images all; do \
		$(BIN)/uv pip compile --quiet light/$$parts.in --python-version 3.11 --universal --constraint constraints.txt \
			--override $(VENV)/no-hub.txt --no-header --no-annotate --output-file light/$$parts.txt || exit; \
	done
