VENV ?= .venv
BIN := $(VENV)/bin
# Without uv on the PATH, a private copy is installed into .uv/.
UV := $(or $(shell uv --version >/dev/null 2>&1 && echo uv),.uv/bin/uv)

.PHONY: install demo test-unit test test-matrix test-gpu test-cluster test-libraries test-latest lint

install: $(VENV)/.installed

.uv/bin/uv:
	python3 -m pip install --quiet --target .uv uv || (python3 -m venv .uv && .uv/bin/pip install --quiet uv)

$(VENV)/.installed: pyproject.toml constraints.txt | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --allow-existing --python 3.12 $(VENV)
	$(UV) pip install --quiet --python $(VENV) --compile-bytecode \
		--constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/megatron-rl train configs/quickstart.yaml

test-unit: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/unit

# In their own order the long files come first, and the unit tests fill the gaps at the end.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-matrix: install
	$(BIN)/pytest --numprocesses 2 -m slow tests/matrix

test-gpu: install
	$(BIN)/pytest -m gpu

test-cluster: install
	$(BIN)/pytest -m slow tests/faults

# verifiers and OpenEnv's server each hold packages at versions that the other refuses, so each has an environment.
# verifiers pins an older mcp than vLLM needs, and works with the newer one.
test-libraries: | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --allow-existing --python 3.12 .venv-openenv
	$(UV) pip install --quiet --python .venv-openenv openenv==0.10.0
	$(UV) venv --quiet --allow-existing --python 3.12 .venv-verifiers
	$(UV) pip install --quiet --python .venv-verifiers --constraint constraints.txt --editable '.[dev]'
	$(UV) pip install --quiet --python .venv-verifiers verifiers==0.4.0
	$(UV) pip install --quiet --python .venv-verifiers 'mcp>=2.2'
	.venv-verifiers/bin/pytest -m libraries tests/e2e/test_libraries.py

LATEST_TESTS := unit/runtime/test_versions parity/test_kernels parity/test_layouts parity/test_vision \
	e2e/test_checkpoints e2e/test_decoding e2e/test_engines e2e/test_mtp e2e/test_vision_engines e2e/test_vllm_integration
NEXT_VLLM ?= vllm

# Tries the newest vLLM, with the torch, Triton and transformers that it asks for, beyond the bounds in pyproject.toml.
# `make test-latest NEXT_VLLM=vllm==0.37.0` names a version.
test-latest: | $(filter .uv/%,$(UV))
	$(UV) venv --quiet --allow-existing --python 3.12 .venv-latest
	$(UV) pip install --quiet --python .venv-latest --editable '.[dev]'
	$(UV) pip install --python .venv-latest --compile-bytecode --upgrade-package vllm --upgrade-package transformers '$(NEXT_VLLM)'
	.venv-latest/bin/pytest -m 'not gpu and not libraries' $(LATEST_TESTS:%=tests/%.py)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
