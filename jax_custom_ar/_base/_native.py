"""Loads the compiled module, registers its XLA FFI handlers, and gives them a compiler."""

import contextlib
import importlib
from typing import Any

import jax
import jaxlib

from jax_custom_ar._base import _config
from jax_custom_ar._base._compiler import Compiler

TARGET = "jax_custom_ar"
START_TARGET, FINISH_TARGET = f"{TARGET}.start", f"{TARGET}.finish"
PRODUCT_TARGET = f"{TARGET}.product"
BARRIER_TARGET = "meet_for_jax_custom_ar"  # Stored programs hold this name.
# Stored programs hold the custom call's attributes. Change what one means only with a new version.
ATTRIBUTE_VERSION = 3

module: Any = None
compiler: Compiler  # if there is a module
missing = ""


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


def check_jaxlib(installed: str, built_with: str) -> None:
    """Refuses a jaxlib whose FFI is older than the headers that the module was built with."""
    if _release(installed) < _release(built_with):
        raise ImportError(f"it needs jaxlib {built_with} or later, but {installed} is installed")


def use_compiler(new: Compiler) -> None:
    global compiler
    compiler = new
    module.use_compiler(new)


def register(compiled: Any, platform: str) -> None:
    """Makes `compiled` the module that serves the custom call on `platform`."""
    global module
    check_jaxlib(jaxlib.__version__, compiled.JAXLIB)
    module = compiled
    use_compiler(Compiler(compiled.headers()))
    jax.ffi.register_ffi_type(f"{TARGET}.site", compiled.site_type(), platform=platform)
    jax.ffi.register_ffi_target(TARGET, compiled.handlers(), platform=platform)
    jax.ffi.register_ffi_target(START_TARGET, compiled.start_handlers(), platform=platform)
    jax.ffi.register_ffi_target(FINISH_TARGET, compiled.finish_handlers(), platform=platform)
    jax.ffi.register_ffi_target(PRODUCT_TARGET, compiled.product_handlers(), platform=platform)
    jax.ffi.register_ffi_type(f"{TARGET}.meeting", compiled.barrier_type(), platform=platform)
    jax.ffi.register_ffi_target(BARRIER_TARGET, compiled.barrier_handlers(), platform=platform)


def apply_environment() -> None:
    """Hands the launch settings to the module."""
    dependent_launch = _config.dependent_launch()
    if module is not None:
        module.allow_dependent_launch(dependent_launch)


try:
    register(importlib.import_module("jax_custom_ar._ffi"), "CUDA")
except ImportError as error:
    missing = f"this installation has no CUDA module ({error})"
with contextlib.suppress(ValueError):  # The first call reports a bad value.
    apply_environment()
