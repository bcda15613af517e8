"""Checks that the records of a call share. Each error names the argument."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = tuple(jnp.dtype(t) for t in (jnp.bfloat16, jnp.float16, jnp.float32))
FLOAT32 = np.finfo(np.float32)

Arrays = dict[str, jax.Array]
Types = Mapping[str, Any]  # anything with .shape and .dtype
Shape = tuple[int, ...]


def array(label: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        return jnp.asarray(value)
    raise TypeError(f"{label} is a {type(value).__name__}; pass an array")


def given(prefix: str, **named: Any) -> Arrays:
    """The operands that are not None. Errors call them by `prefix` and the caller's own word."""
    return {
        name: array(prefix + name.removeprefix("expert_"), value)
        for name, value in named.items()
        if value is not None
    }


def scalar(value: Any) -> Any:
    """An array of one element without its dimensions, which checkpoints and other libraries add."""
    is_array = isinstance(value, jax.Array | np.ndarray)
    return value.reshape(()) if is_array and value.ndim and value.size == 1 else value


def pick(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: arrays[name] for name in names if name in arrays}


def number(name: str, value: Any, least: float, rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; pass a Python number")
    if not least <= float(value) <= float(FLOAT32.max):
        raise ValueError(f"{name} is {value!r}; it must be {rule} in float32")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def dimension(name: str, value: Any, rank: int, usable: int | None = None) -> int:
    """A dimension of an array of `rank`, counted from 0. Only the first `usable` will do."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; pass a Python int")
    found = int(value) + rank * (int(value) < 0)
    if not 0 <= found < (rank if usable is None else usable):
        last = "" if usable is None else ", and rows need the last one whole"
        raise ValueError(f"{name} is {value}, but there are {rank} dimensions{last}")
    return found


def expect_dtype(label: str, got: Any, *allowed: Any) -> None:
    names = list(dict.fromkeys(np.dtype(d).name for d in allowed))
    if got.dtype.name not in names:
        raise TypeError(f"{label} has dtype {got.dtype}; use {' or '.join(names)}")


def expect_shape(label: str, got: Any, fits: bool, rule: str) -> None:
    if not fits:
        raise ValueError(f"{label} has shape {tuple(got.shape)}, but {rule}")
