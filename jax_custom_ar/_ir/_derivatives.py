"""A value that is computed one way and differentiated another.

It is a primitive, since JAX drops a `custom_jvp` inside a loop once it has taken one derivative.
"""

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_custom_ar._base import _compat


def graft(old: Any, new: Any) -> Any:
    """`new`, with the derivative of `old`."""
    return _graft_p.bind(old, new)


def _jvp(primals: Any, tangents: Any) -> Any:
    return graft(*primals), tangents[0]


def _batch(axis: Any, args: Any, dims: Any) -> Any:
    if dims[0] is None and dims[1] is None:
        return graft(*args), None
    pairs = zip(args, dims, strict=True)
    return graft(*(_compat.match_axis(axis, dim, 0, x) for x, dim in pairs)), 0


def _transpose(cotangent: Any, old: Any, new: Any) -> Any:
    """The two are equal, and only `old` can be taken apart."""
    return [cotangent if ad.is_undefined_primal(old) else None, None]


_graft_p = Primitive("graft")
_graft_p.def_impl(lambda old, new: new)
_graft_p.def_abstract_eval(lambda old, new: new)
mlir.register_lowering(_graft_p, lambda ctx, old, new: [new])
ad.primitive_jvps[_graft_p] = _jvp
ad.primitive_transposes[_graft_p] = _transpose
_compat.fancy_primitive_batchers[_graft_p] = _batch
