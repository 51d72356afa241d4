# Every target sets up what it needs, in .venv.

PYTHON ?= python3
MODEL ?=
ARGS ?=
TORCH ?= torch==2.13.0

BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
# torch and the tools are installed uncompiled, since most of their files are never imported. The first import compiles.
unexport PYTHONDONTWRITEBYTECODE

# What an install builds from. Python files are not among them, as the install is editable.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find libs/kvbaton_engine/backends/native/csrc -type f)
IMAGE_INPUTS := $(BUILD_INPUTS) docker/Dockerfile docker/build-in-chroot.sh $(shell find libs services sidecar -name '*.py')
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
GPU_TESTS := tests/engine/backends/cuda tests/gpu tests/regressions tests/handoff tests/failures/test_failover.py
GPU_TESTS += $(wildcard tests/engine/speculative/test_*.py) $(wildcard tests/engine/speculative/*/test_handoff.py)
GPU_TESTS += tests/engine/ranks/test_split_clusters.py
# A GPU's pool ends with its sidecar, so no worker outlives one there.
GPU_TESTS += -k 'not (outlive_a_fault and sidecar)'

.PHONY: run dev test test-simulation lint format protos soak request-cost fuzz clean image-in-chroot
.PHONY: test-chart test-namespaces test-promtool test-image test-containers test-speculators test-lm-eval
.PHONY: test-gpu gpu-bundle test-extras test-kernels test-flashinfer test-block-heads test-packers test-schemas test-clients
.PHONY: test-openapi

## Serve a model: make run [MODEL=name] [ARGS="-c examples/ngram.yaml"]
run: .venv/.installed
	$(BIN)/kvbaton serve $(if $(MODEL),"$(MODEL)") $(ARGS)

## Install the package and the tools into .venv.
dev: .venv/.installed-dev

## Run the tests, side by side: make test [ARGS="tests/config -x"]
test: .venv/.installed-dev
	$(BIN)/pytest -n auto --dist=loadgroup --no-loadscope-reorder $(ARGS)

## The tests that need a model over 1 GB, which they download: make test-models [ARGS="-k granite"]
test-models: .venv/.installed-dev
	$(BIN)/pytest tests/real_models $(ARGS)

## Walk the masks of every schema in our pydantic and zod sets, on both engines. Needs node and npm.
test-schemas: .venv/.installed-dev build/zod
	$(BIN)/pytest -s tests/outside/test_schema_sets.py $(ARGS)

build/zod:
	npm install --prefix $@.partial zod@4.6.7 zod-4.1@npm:zod@4.1.13
	mv $@.partial $@

## Run real agents through a tool loop on SmolLM3-3B, which it downloads: make test-clients [ARGS="-k codex"]
test-clients: .venv/.installed-dev .venv/clients/.installed
	$(BIN)/pytest tests/outside/test_clients.py $(ARGS)

# Kept apart, so that their dependencies change nothing that the server runs with.
.venv/clients/.installed: tests/outside/clients/requirements.txt | .venv/.created
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --requirement $<
	@touch $@

## Check that lm-eval writes the same samples at any concurrency, and with a drafter.
test-lm-eval: .venv/.installed-dev .venv/lm-eval/.installed
	$(BIN)/pytest tests/outside/test_lm_eval.py $(ARGS)

.venv/lm-eval/.installed: | .venv/.created
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile 'lm-eval[api]==0.4.13' transformers==5.19.0
	@touch $@

## Send schemathesis's requests to every route, and hold the answers to /openapi.json.
test-openapi: .venv/.installed-dev .venv/schemathesis/.installed
	$(BIN)/pytest tests/outside/test_openapi.py $(ARGS)

# Kept apart, since it sets its own bounds on pytest and hypothesis.
.venv/schemathesis/.installed: | .venv/.created
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile schemathesis==4.32.5
	@touch $@

## Install the chart against a real API server. Needs helm, kube-apiserver and etcd.
test-chart: .venv/.installed-dev
	$(BIN)/pytest tests/outside/test_chart.py $(ARGS)

## Serve across network namespaces. Needs root, helm, iproute2 and bubblewrap.
test-namespaces: .venv/.installed-dev
	$(BIN)/pytest tests/outside/test_namespaces.py $(ARGS)

## Check the metrics and test the alert rules. Needs promtool.
test-promtool: .venv/.installed-dev
	$(BIN)/pytest tests/outside/test_promtool.py $(ARGS)

## Serve from the CPU image, with no container engine. Needs root, buildah and mmdebstrap.
test-image: image-in-chroot .venv/.installed-dev
	$(BIN)/pytest tests/outside/test_image.py $(ARGS)

image-in-chroot: build/.image

build/.image: $(IMAGE_INPUTS)
	docker/build-in-chroot.sh localhost/kvbaton:$(VERSION) --build-arg "TORCH=$(TORCH)"
	@mkdir -p build && touch $@

## Check the Compose files, and bring them up if there is a Docker engine. Needs docker-compose.
test-containers: .venv/.installed-dev
	$(BIN)/pytest -rs tests/outside/test_containers.py $(ARGS)

## On a GPU: a benchmark, which also compiles the kernels, and then the exactness suite on the CUDA backend.
test-gpu: .venv/.installed-gpu
	$(BIN)/python benchmarks/cuda_backend.py $(if $(MODEL),"$(MODEL)")
	KVBATON_BACKEND=cuda $(BIN)/pytest -rs $(GPU_TESTS) $(ARGS)

## Pack build/gpu-bundle, which installs and tests on a GPU host that has no network: see docs/gpu.md.
gpu-bundle: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python tests/gpu_bundle/pack.py build/gpu-bundle

## Check with a dry run that every extra resolves, and that the CUDA image agrees with its own.
test-extras: .venv/.installed-dev
	$(BIN)/pytest tests/outside/test_extras.py $(ARGS)

## Compile the CUDA kernels for sm_80, sm_89, sm_90 and sm_100. Needs no GPU.
test-kernels: .venv/.installed-dev
	$(BIN)/pytest tests/outside/test_compiled_kernels.py $(ARGS)

## Check our FlashInfer calls against the source of the pinned release. Needs no GPU.
test-flashinfer: .venv/.installed-dev build/flashinfer
	$(BIN)/pytest tests/outside/test_flashinfer.py $(ARGS)

build/flashinfer: pyproject.toml | .venv/.created
	rm -rf $@
	$(BIN)/pip download --no-deps --dest $@ '$(shell grep -o 'flashinfer-python[^"]*' pyproject.toml)'

## Play 2,000 random schedules in the simulation, where `make test` plays 500.
test-simulation: .venv/.installed-dev
	SCHEDULES=2000 $(BIN)/pytest tests/simulation/test_any_schedule.py $(ARGS)

## Kill and freeze processes under load for ten minutes: make soak [ARGS="--minutes 1 --seed 7"]
soak: .venv/.installed-dev
	$(BIN)/python tests/soak.py $(ARGS)

## The memory and event-loop time that each heavy request costs: make request-cost [ARGS="--scales 1"]
request-cost: .venv/.installed-dev
	PYTHONPATH=tests $(BIN)/python benchmarks/request_cost.py $(ARGS)

## Fuzz each parser for 30 seconds: make fuzz [ARGS="--only http_body --seconds 600"]
fuzz: .venv/.installed-dev build/atheris
	PYTHONPATH=tests:build/atheris $(BIN)/python tests/fuzz/run.py $(ARGS)

# Kept apart, since it has wheels for few platforms.
build/atheris: | .venv/.created
	$(BIN)/pip install --target $@.partial 'atheris>=3,<4'
	mv $@.partial $@

## Check our EAGLE-3 head against the speculators package.
test-speculators: .venv/.installed-dev .venv/speculators
	PYTHONPATH=.venv/speculators $(BIN)/pytest tests/engine/speculative/eagle3/against_speculators.py $(ARGS)

# Kept apart, and given only what its model needs: its full list of dependencies would bring another torch.
.venv/speculators: | .venv/.created
	$(BIN)/pip install --no-compile --target $@.partial datasets==5.1.0 loguru==0.7.3 transformers==5.19.0
	$(BIN)/pip install --no-deps --target $@.partial speculators==0.9.0 hs-connectors==0.9.0
	mv $@.partial $@

## Check our DFlash and DSpark drafts against the dflash, specforge and speculators packages.
test-block-heads: .venv/.installed-dev .venv/speculators .venv/block-heads
	PYTHONPATH=.venv/speculators:.venv/block-heads $(BIN)/pytest tests/outside/test_block_heads.py $(ARGS)

# Their models need only what speculators has. specforge's own dependencies would bring SGLang.
.venv/block-heads: | .venv/.created
	$(BIN)/pip install --no-deps --target $@.partial dflash==0.1.0 specforge==0.2.0
	mv $@.partial $@

## Check that we read the integer checkpoints that AutoAWQ, AutoGPTQ, GPTQModel and compressed-tensors pack.
test-packers: .venv/.installed-dev .venv/packers .venv/newer-packers
	PYTHONPATH=.venv/packers $(BIN)/pytest tests/outside/test_packers.py $(ARGS)
	PYTHONPATH=.venv/newer-packers:.venv/packers $(BIN)/pytest tests/outside/test_packers.py -k 'compressed and not g_idx'

# With only what their packing imports, and built in place: their lists of dependencies would bring another torch.
.venv/packers: | .venv/.created
	$(BIN)/pip install --no-compile --no-deps --no-build-isolation --target $@.partial \
		autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 compressed-tensors==0.18.0
	$(BIN)/pip install --no-compile --no-deps --target $@.partial accelerate==1.16.0 defuser==0.0.28 device-smi==0.5.7 \
		logbar==0.4.15 loguru==0.8.0 pypcre==0.6.4 threadpoolctl==3.8.0 tokenicer==0.0.14
	mv $@.partial $@

# It no longer writes weight_g_idx, which published checkpoints have.
.venv/newer-packers: | .venv/.created
	$(BIN)/pip install --no-compile --no-deps --target $@.partial compressed-tensors==0.21.0
	mv $@.partial $@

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

# torch goes in first, so that TORCH can choose its build: on Linux, the default brings CUDA libraries that we do not use.
.venv/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvbaton needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile $(TORCH)
	$(BIN)/python -W ignore -c 'import torch'
	@touch $@

.venv/.installed: .venv/.created $(BUILD_INPUTS)
	$(BIN)/pip install --editable .
	@touch $@

.venv/.installed-dev: .venv/.created $(BUILD_INPUTS)
	$(BIN)/pip install --no-compile --editable '.[dev,xgrammar]'
	@touch $@ .venv/.installed

.venv/.installed-gpu: .venv/.installed-dev
	$(BIN)/pip install --no-compile --editable '.[dev,xgrammar,cuda]'
	@touch $@
