PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What does legato mean in music? Answer in a few sentences.
JOBS ?= 2
# Slow variants of tests that others cover, left out to keep CI under 25 minutes. `make test DESELECTED=` runs them too.
DESELECTED ?= @tests/deselected.txt

VENV := .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --no-compile
# Python compiles only the few modules that are imported, so it must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

# On Linux, PyPI's torch brings gigabytes of CUDA 13, which is of use only with an NVIDIA driver from 580 on.
DRIVER = $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -o -m1 '^[0-9][0-9]*')
TORCH_BUILD ?= $(shell [ "$$(uname)" = Linux ] && case "$(DRIVER)" in ("") echo cpu;; (5[2-7]?) echo cu126;; esac)
TORCH = torch==2.13.0+$(TORCH_BUILD)
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH_BUILD)

NVRTC_VERSIONS := 12.6 12.8 12.9 13.0
NVRTC_TESTS ?= tests/jit/test_toolchain.py tests/jit/test_decode_kernel.py tests/ops/test_attention_build.py \
	tests/ops/test_moe_build.py tests/ops/test_gemm.py tests/executor/test_cuda.py tests/jit/test_four_bit_builds.py \
	tests/jit/test_drafted_kernel.py tests/ops/test_attention_chunk.py tests/executor/test_delta.py \
	-k 'test_toolchain or test_decode_kernel or compile'

.PHONY: run test test-gpu pytest lint format install nvrtc matrix

# The prompt travels in the environment, so that quotes in it need no escaping.
run: export PROMPT := $(PROMPT)
run: $(VENV)/.runs
	$(BIN)/legato generate "$(MODEL)" "$$PROMPT" --temperature 0 --max-tokens 200

test: lint pytest

pytest: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile $(DESELECTED) $(PYTEST_ARGS)

# More workers than cores, as some wait for the card.
test-gpu: JOBS = 20
test-gpu: install
	OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 \
		$(BIN)/pytest -m gpu --numprocesses $(JOBS) --dist loadgroup $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Compiles every kind of kernel with each NVRTC that a supported torch brings. `make nvrtc-12.6` takes one.
nvrtc: $(NVRTC_VERSIONS:%=nvrtc-%)

nvrtc-%: install
	$(INSTALL) --quiet --upgrade --target $(VENV)/$@ \
		$(if $(filter 12.%,$*),cuda-bindings==12.9.4 nvidia-cuda-nvrtc-cu12,nvidia-cuda-nvrtc)=='$*.*'
	LEGATO_TEST_NVRTC=$* PYTHONPATH=$(VENV)/$@:tests \
		LD_PRELOAD=$$(echo $(foreach name,libnvrtc libnvrtc-builtins,$(VENV)/$@/nvidia/*/lib/$(name).so.*)) \
		$(BIN)/pytest -p preloaded_nvrtc --numprocesses $(JOBS) -m 'not gpu' $(NVRTC_TESTS)

# Compiles each card's kernels for its own architecture, with no GPU, and holds them to its limits.
matrix: install
	LEGATO_TEST_MATRIX=1 $(BIN)/pytest --numprocesses $(JOBS) tests/cards/test_matrix.py $(PYTEST_ARGS)

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable '.[dev]'
	touch $(VENV)/.runs $@

$(VENV)/.runs: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable .
	touch $@

# An existing environment keeps its torch. A mirror that pip is set up for comes before PyTorch's own index.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Legato needs Python 3.11 or newer: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@[ -z "$(TORCH_BUILD)" ] || $(BIN)/pip show --quiet torch 2>/dev/null \
		|| $(BIN)/pip install --no-compile --no-deps $(TORCH) 2>/dev/null \
		|| $(BIN)/pip install --no-compile --no-deps $(TORCH) --index-url $(TORCH_INDEX) \
		|| echo "$(TORCH) is not to be had, so PyPI's torch is next. It is for CUDA 13, and takes gigabytes."
	touch $@
