# `make demo` and `make test` do all the set-up, into .venv. See docs/install.md.

PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find ffi -type f)
NATIVE = $(shell git ls-files '*.cc' '*.h' '*.cu' '*.cuh')

# JAX's CUDA plugin, where there is a driver. CUDA 13 needs driver 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
                  | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
COMMA := ,

.PHONY: demo check test lint format clean

demo: .venv/package
	$(BIN)/python -m jax_custom_ar demo

# The inner loop. It needs no CUDA module: it runs the kernels on the host instead.
check: lint
	$(BIN)/python -m tests.run --quick $(ARGS)

test: .venv/installed
	$(BIN)/python -m tests.run $(ARGS)

lint: | $(BIN)/ruff
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: | $(BIN)/ruff
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf .venv build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

# The package and the tools without the kernels, unless something is installed already.
$(BIN)/ruff: | $(BIN)/python
	JAX_CUSTOM_AR_NO_CUDA=1 $(BIN)/python -m pip install --quiet --editable '.[dev]'

.venv/package: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	touch $@

.venv/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev$(if $(CUDA),$(COMMA)$(CUDA))]'
	$(if $(filter cuda12,$(CUDA)),$(BIN)/python -m pip uninstall --quiet --yes nvidia-cuda-nvrtc)
	touch $@ .venv/package
