"""A name for the program that is being lowered, which its ranks compare in every exchange.

It covers the function's name, and the operations and types that lead to its results. Values are
left out, since processes may each have their own, and so are prints and the order of tracing.
"""

import contextlib
import contextvars
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jax_custom_ar._base import _compat

_enclosing = contextvars.ContextVar("enclosing program", default="")
_outlines: weakref.WeakKeyDictionary[core.Jaxpr, int] = weakref.WeakKeyDictionary()


def _hash(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _outline(jaxpr: core.Jaxpr) -> int:
    if jaxpr in _outlines:
        return _outlines[jaxpr]
    made: dict[Any, int] = {}

    def of(atom: Any) -> int:
        origin = made.get(atom, 0) if isinstance(atom, core.Var) else 0
        return _hash(origin, getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None))

    for equation in jaxpr.eqns:
        bodies = map(_outline, core.jaxprs_in_params(equation.params))
        step = _hash(equation.primitive.name, sorted(map(of, equation.invars)), *bodies)
        made |= dict.fromkeys(equation.outvars, step)
    return _outlines.setdefault(jaxpr, _hash(sorted(map(of, jaxpr.outvars))))


def name() -> str:
    if enclosing := _enclosing.get():
        return enclosing
    function, jaxpr = _compat.being_lowered()
    return f"{function} #{_outline(jaxpr):08x}"


@contextlib.contextmanager
def part_of(program: str) -> Iterator[None]:
    """What is lowered meanwhile is a piece of that program."""
    token = _enclosing.set(program)
    try:
        yield
    finally:
        _enclosing.reset(token)
