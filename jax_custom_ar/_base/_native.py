"""Loads the compiled module and registers its XLA FFI handlers."""

import contextlib
import importlib
from typing import Any

import jax
import jaxlib

from jax_custom_ar._base import _config

TARGET = "jax_custom_ar"
MEETING_TARGET = "meet_for_jax_custom_ar"
# Stored programs hold the custom call's attributes. Change what one means only with a new version.
ATTRIBUTE_VERSION = 3
OLDEST_JAXLIB = (0, 10, 2)
_OLDEST_WITH_CUDA_HOOK = (0, 11, 2)

module: Any = None
platform = missing = ""


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3] if part.isdigit())


def has_compiler_hook() -> bool:
    """Whether there is a module, on a platform where XLA is known to run a pass of ours."""
    recent = _release(jaxlib.__version__) >= _OLDEST_WITH_CUDA_HOOK
    return module is not None and (recent or platform != "CUDA")


def check_jaxlib(version: str) -> None:
    """Refuses a jaxlib whose FFI is older than the headers that the module was built with."""
    if _release(version) < OLDEST_JAXLIB:
        oldest = ".".join(map(str, OLDEST_JAXLIB))
        raise ImportError(
            f"jax_custom_ar needs jaxlib {oldest} or later, but {version} is installed"
        )


def register(compiled: Any, served: str) -> None:
    """Makes `compiled` the module that serves the custom call on the platform `served`."""
    global module, platform
    module, platform = compiled, served
    jax.ffi.register_ffi_type(f"{TARGET}.site", compiled.site_type(), platform=platform)
    jax.ffi.register_ffi_target(TARGET, compiled.handlers(), platform=platform)
    jax.ffi.register_ffi_type(f"{TARGET}.meeting", compiled.meeting_type(), platform=platform)
    jax.ffi.register_ffi_target(MEETING_TARGET, compiled.meeting_handlers(), platform=platform)


def apply_environment() -> None:
    """Hands the launch settings to the module."""
    dependent_launch = _config.dependent_launch()
    if module is not None:
        module.allow_dependent_launch(dependent_launch)


check_jaxlib(jaxlib.__version__)
try:
    register(importlib.import_module("jax_custom_ar._ffi"), "CUDA")
except ImportError as error:
    missing = f"this installation has no CUDA module ({error})"
with contextlib.suppress(ValueError):  # The first call reports a bad value.
    apply_environment()
