"""Functions that are computed one way and differentiated another."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

_Flat = Callable[..., Sequence[Any]]


def differentiated_as(function: _Flat, other: _Flat) -> _Flat:
    """`function`, in whose place `other` runs when it is differentiated. Both give equal values."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def of_moving(values: dict[int, Any]) -> list[Any]:
            return [*other(*(values.get(i, primal) for i, primal in enumerate(primals)))]

        return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))

    wrapped = jax.custom_jvp(lambda *args: [*function(*args)])
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


@jax.custom_jvp
def graft(old: Any, new: Any) -> Any:
    """`new`, with the derivative of `old`."""
    return new


graft.defjvp(lambda primals, tangents: (graft(*primals), tangents[0]))
