# `make demo` and `make test` do all the set-up, into .venv. docs/install.md has the switches.

PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find ffi -type f)
NATIVE = $(shell git ls-files '*.cc' '*.h' '*.cu' '*.cuh')

# JAX's CUDA plugin, where there is a driver. CUDA 13 needs driver 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
                  | sed -n '1s/^\([0-9][0-9]*\)\..*/\1/p')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo ,cuda13 || echo ,cuda12))

.PHONY: demo test lint format clean

demo: .venv/installed
	$(BIN)/python -m jax_custom_ar demo

test: .venv/installed
	$(BIN)/python -m tests.run $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf .venv build

.venv/installed: $(SOURCES)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	$(PYTHON) -m venv .venv
	@echo "Installing. The kernels take a few minutes to compile."
	$(BIN)/python -m pip install --quiet --editable '.[dev$(CUDA)]'
	touch $@
