"""What a call must know of the whole program that is being lowered."""

import contextlib
import contextvars
import dataclasses
import math
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

from jax.extend import core

from jax_custom_ar._base import _compat

_VIEWS = ("reshape", "squeeze", "sharding_constraint", "reshard", "pvary", "optimization_barrier")


@dataclasses.dataclass(frozen=True)
class Program:
    """A program, as its calls see it.

    Attributes:
      name: what its ranks compare in every exchange. It covers the function's name, and the
        operations and types that lead to its results. Values are left out, since processes may each
        have their own, and so are prints and the order of tracing.
      computed: how many elements the arrays have that it computes, or that a scan slices off.
    """

    name: str
    computed: tuple[int, ...]

    def may_compute(self, size: int, devices: int) -> bool:
        """Whether a device's block of `size` elements could be anything but part of an argument."""
        return any(n % size == 0 and devices % (n // size) == 0 for n in self.computed)


_enclosing = contextvars.ContextVar[Program | None]("enclosing program", default=None)
_sizes: weakref.WeakKeyDictionary[core.Jaxpr, frozenset[int]] = weakref.WeakKeyDictionary()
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


def _computed(jaxpr: core.Jaxpr) -> frozenset[int]:
    if jaxpr in _sizes:
        return _sizes[jaxpr]
    arrays: list[Any] = []
    inner: set[int] = set()
    for equation in jaxpr.eqns:
        bodies = [*core.jaxprs_in_params(equation.params)]
        inner = inner.union(*map(_computed, bodies))
        if equation.primitive.name == "scan":
            arrays += bodies[0].invars[sum(_compat.scan_counts(equation.params)) :]
        elif not bodies and equation.primitive.name not in _VIEWS:
            arrays += equation.outvars
    sizes = (math.prod(getattr(array.aval, "shape", ())) for array in arrays)
    return _sizes.setdefault(
        jaxpr, frozenset(inner.union(n for n in sizes if type(n) is int and n))
    )


def current() -> Program:
    if enclosing := _enclosing.get():
        return enclosing
    function, jaxpr = _compat.being_lowered()
    return Program(f"{function} #{_outline(jaxpr):08x}", tuple(sorted(_computed(jaxpr))))


@contextlib.contextmanager
def part_of(program: Program) -> Iterator[None]:
    """What is lowered meanwhile is a piece of that program."""
    token = _enclosing.set(program)
    try:
        yield
    finally:
        _enclosing.reset(token)
