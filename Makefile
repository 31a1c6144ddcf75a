PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the virtual environment, such as PINS="torch==2.13.0 triton==3.6.0".
PINS ?=
# The folder that gpu-check writes its log and its benchmark results to.
OUT ?= build/gpu-check

PYTEST = $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: run test test-full test-kernels lint vllm gpu-check

run: $(VENV)/.installed
	$(VENV)/bin/glowplug warmup qwen3-30b-a3b-fp8

# An interpreting process cannot compile, so each test target runs pytest twice.
test: $(VENV)/.installed
	$(PYTEST)
	TRITON_INTERPRET=1 $(PYTEST)

test-full: $(VENV)/.installed
	$(PYTEST) --full
	TRITON_INTERPRET=1 $(PYTEST) --full

# Only what depends on the version of Triton.
test-kernels: $(VENV)/.installed
	$(PYTEST) tests/offline
	TRITON_INTERPRET=1 $(PYTEST)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The tests and gpu-check compare with vLLM's kernels once they are here.
vllm:
	PYTHON="$(PYTHON)" sh scripts/fetch-vllm build/vllm

gpu-check:
	PYTHON="$(PYTHON)" sh scripts/gpu-check "$(OUT)"

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@
