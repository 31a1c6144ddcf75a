PYTHON ?= python3
VENV ?= .venv
# Extra requirements for the virtual environment, such as PINS="torch==2.13.0 triton==3.6.0".
PINS ?=
# The folder that gpu-check writes its log and its benchmark results to.
OUT ?= build/gpu-check
# The seconds after which each stage of gpu-check is stopped, if not its own default.
LIMIT ?=
# The version of Python that gpu-check-deps downloads for, such as 3.12, if not that of PYTHON.
PYTHON_VERSION ?=
# What simulate runs, if not its own defaults: a hub name or a folder, a format and an architecture.
MODEL ?=
QUANTIZE ?=
TARGET ?=
# b12x goes into an environment of its own, on top of the first.
B12X ?= b12x==1.5.1
B12X_VENV ?= .venv-b12x

PYTEST_ARGS = -m pytest -q -n auto --maxprocesses 8 --dist worksteal
PYTEST = $(VENV)/bin/python $(PYTEST_ARGS)

.PHONY: run test test-slow test-full test-kernels test-b12x simulate lint vllm gpu-check gpu-check-deps

run: $(VENV)/.installed
	$(VENV)/bin/glowplug warmup qwen3-30b-a3b-fp8

# The kernel tests run twice more, each time in a process of their own: on Triton's interpreter,
# which cannot compile, and on their compiled PTX.
test: $(VENV)/.installed
	$(PYTEST) -m 'not (pair or slow)'
	TRITON_INTERPRET=1 $(PYTEST) -m 'not (pair or slow)'
	$(PYTEST) --simulate

# What `test` leaves out to stay quick. CI runs both.
test-slow: $(VENV)/.installed
	$(PYTEST) -m 'pair or slow'
	TRITON_INTERPRET=1 $(PYTEST) -m 'pair or slow'

test-full: $(VENV)/.installed
	$(PYTEST) --full
	TRITON_INTERPRET=1 $(PYTEST) --full
	$(PYTEST) --simulate --full

# Only what depends on the version of Triton, with each format, dtype and target once.
test-kernels: $(VENV)/.installed
	$(PYTEST) -m 'triton_version and not pair'
	TRITON_INTERPRET=1 $(PYTEST) -m 'triton_version and not pair'
	$(PYTEST) --simulate

# A dry run needs a process of its own, and a second one for values. They share their binaries.
test-b12x: $(B12X_VENV)/.installed
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
	export GLOWPLUG_TEST_CACHE_DIR="$${GLOWPLUG_TEST_CACHE_DIR:-$$cache}" && \
	$(B12X_VENV)/bin/python $(PYTEST_ARGS) --dry-run && \
	TRITON_INTERPRET=1 $(B12X_VENV)/bin/python $(PYTEST_ARGS) --dry-run && \
	$(B12X_VENV)/bin/python $(PYTEST_ARGS) --dist loadfile -m b12x

simulate: $(VENV)/.installed
	@$(VENV)/bin/python -m tests.simulator $(if $(MODEL),--model "$(MODEL)") \
		$(if $(QUANTIZE),--quantize "$(QUANTIZE)") $(if $(TARGET),--target "$(TARGET)")

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The tests and gpu-check compare with vLLM's kernels once they are here.
vllm:
	PYTHON="$(PYTHON)" sh scripts/fetch-vllm build/vllm

GPU_CHECK = PYTHON="$(PYTHON)" sh scripts/gpu-check "$(OUT)"
GPU_CHECK_STAGES = gpu-check-values gpu-check-speed gpu-check-end-to-end
.PHONY: $(GPU_CHECK_STAGES)

gpu-check:
	$(GPU_CHECK) $(if $(LIMIT),--limit $(LIMIT))

$(GPU_CHECK_STAGES): gpu-check-%:
	$(GPU_CHECK) $* $(if $(LIMIT),--limit $(LIMIT))

# For a GPU machine that lacks these and has no network. gpu-check looks for them in build/deps.
gpu-check-deps:
	rm -rf build/deps
	$(PYTHON) -m pip install --quiet --target build/deps --only-binary :all: \
		$(if $(PYTHON_VERSION),--python-version $(PYTHON_VERSION)) 'msgspec>=0.18' 'tomlkit>=0.12'

%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@

# The oldest supported Triton. Where torch is a CUDA build it pins its own, so replace it after.
.venv-triton36/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 --editable '.[test]'
	$(@D)/bin/pip install --quiet --no-deps triton==3.6.0
	touch $@

SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

$(B12X_VENV)/.installed: $(VENV)/.installed
	$(PYTHON) -m venv $(B12X_VENV)
	echo "import site; site.addsitedir('$$($(VENV)/bin/python $(SITE))')" \
		> "$$($(B12X_VENV)/bin/python $(SITE))/base.pth"
	$(B12X_VENV)/bin/pip install --quiet '$(B12X)'
	touch $@
