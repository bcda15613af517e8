"""The JAX_CUSTOM_AR_* environment variables. Each is read when it is needed, never cached."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

DEFAULT_TIMEOUT = 600.0

_PREFIX = "JAX_CUSTOM_AR_"
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_overrides: list[dict[str, str]] = [{}]


@contextlib.contextmanager
def overridden(**values: str) -> Iterator[None]:
    """Variables without their prefix, for all threads.

    The environment must not change while a program runs: its threads read it to start a compiler.
    """
    _overrides.append(_overrides[-1] | values)
    try:
        yield
    finally:
        _overrides.pop()


def _read(name: str) -> str:
    return _overrides[-1].get(name, os.environ.get(_PREFIX + name, "")).strip().lower()


def _invalid(name: str, choices: str) -> ValueError:
    return ValueError(f"{_PREFIX}{name} is {os.environ[_PREFIX + name]!r}; use {choices}")


def _switch(name: str, default: bool) -> bool:
    value = _read(name)
    if not value:
        return default
    if value not in _SWITCH:
        raise _invalid(name, "one of " + ", ".join(_SWITCH))
    return _SWITCH[value]


def strategy(known: Sequence[str]) -> str:
    """The strategy that replaces `auto`."""
    value = _read("STRATEGY") or "auto"
    if value not in known:
        raise _invalid("STRATEGY", "one of " + ", ".join(known))
    return value


def disabled() -> bool:
    """Whether every call is `psum` and plain JAX."""
    return _switch("DISABLE", False)


def dependent_launch() -> bool:
    """Whether kernels may use programmatic dependent launch."""
    return _switch("PDL", True)


def prefetch() -> bool:
    """Whether calls may bring the next matmul's weight into the cache."""
    return _switch("PREFETCH", True)


def _automatic_switch(name: str) -> str:
    """Gives "on" for wherever it can be, "auto" for where that gains, or "off"."""
    if _read(name) in ("", "auto"):
        return "auto"
    if _read(name) not in _SWITCH:
        raise _invalid(name, "auto, or one of " + ", ".join(_SWITCH))
    return "on" if _switch(name, True) else "off"


def matmuls() -> str:
    """When a call runs the matmuls beside it."""
    return _automatic_switch("MATMULS")


def overlap() -> str:
    """When an exchange runs on the side stream."""
    return _automatic_switch("OVERLAP")


def timeout() -> float:
    """Seconds that a rank waits for its peers."""
    try:
        seconds = float(_read("TIMEOUT") or DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise _invalid("TIMEOUT", "a positive number of seconds")
    return seconds


def tuning_path() -> str | None:
    """The tuning table that `connect` loads. Unlike the others, this value keeps its case."""
    return os.environ.get(_PREFIX + "TUNING", "").strip() or None


def cache_folder() -> Path | None:
    """Where compiled kernels are kept, if anywhere."""
    if _SWITCH.get(_read("CACHE")) is False:
        return None
    if _read("CACHE") not in ("", *_SWITCH):
        return Path(os.path.expanduser(os.environ[_PREFIX + "CACHE"].strip())).absolute()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return usual / "jax_custom_ar" if usual.is_absolute() else None
