"""Refuses XLA's CONCURRENT scheduling, which would run two calls at once on one workspace."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_custom_ar._base import _compat, _native

_OPTION = "xla_gpu_command_buffer_scheduling_mode"
# An exchange between ranks, or a placeholder that XLA's partitioner may turn into one.
_EXCHANGE = re.compile(rf'@{_native.TARGET}(\.partitioned\(|\(.*\bgroup = "[^"])')


def _is_concurrent(mode: object) -> bool:
    return str(mode).upper().startswith("CONCURRENT")


def _refusal(where: str, mode: object) -> ValueError:
    return ValueError(
        f"{where} sets {_OPTION}={mode}, which lets two all-reduces run at once on one workspace; "
        "use LHS or SERIALIZE"
    )


@contextlib.contextmanager
def _checked(module: object, options: Mapping[str, Any]) -> Iterator[None]:
    if _is_concurrent(options.get(_OPTION)) and _EXCHANGE.search(str(module)):
        raise _refusal("compiler_options", options[_OPTION])
    yield


@functools.cache
def _watch_compilations() -> None:
    _compat.around_compiling(_checked)


def refuse_concurrent() -> None:
    """Raises if XLA_FLAGS asks for it, and from now on if a program with an exchange does."""
    _watch_compilations()
    modes = re.findall(rf"{_OPTION}[= ]+[\"']?(\w+)", os.environ.get("XLA_FLAGS", ""))
    if modes and _is_concurrent(modes[-1]):
        raise _refusal("XLA_FLAGS", modes[-1])
