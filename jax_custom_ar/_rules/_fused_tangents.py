"""The tangents of a call's residual and norm as one primitive, which transposes to one kernel."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, mlir

from jax_custom_ar._call._arguments import Arrays, pick
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._epilogue import Epilogue
from jax_custom_ar._call._norm import add
from jax_custom_ar._rules import _backward, _composite, _notes
from jax_custom_ar._rules._norm_tangent import norm_tangent
from jax_custom_ar._rules._sharding import typed_layout
from jax_custom_ar._rules._transposes import varying

_TOTALS = {"weight": "weight_total", "bias": "bias_total"}


def serves(call: Call, x: jax.Array, z: jax.Array, moved: Arrays) -> bool:
    """Whether a kernel has the backward pass. `moved` is as for `fused_tangents`."""
    assert call.epilogue is not None
    if call.ranks.shard_residual or "eps" in moved or moved.keys() <= {"weight"}:
        return False
    if call.epilogue.subtract_mean or "norm_bias" in moved:
        return False
    if (call.epilogue.wide_norm and x.dtype != jnp.float32) or any(typed_layout(z)):
        return False
    norm = jax.ShapeDtypeStruct(z.shape, x.dtype)
    return _backward.takes_rows(norm, len(_TOTALS.keys() & moved.keys()))


def fused_tangents(call: Call, z: jax.Array, operands: Arrays, moved: Arrays) -> list[jax.Array]:
    """The tangents of the norm's input `z`, and of the norm.

    Args:
      moved: those of the weight, and of the terms of `z`: "sum", "bias" and "residual".
    """
    assert call.epilogue is not None
    at = {"norm_input": z} | pick(operands, "weight", "eps")
    arrays = [
        *at.values(),
        *(a.astype(jnp.float32) if n in _TOTALS else a for n, a in moved.items()),
    ]
    # The transposes of these casts sum a parameter's gradient over the devices that share it.
    axes = frozenset().union(*map(varying, arrays))
    arrays = [lax.pcast(a, tuple(axes - varying(a)), to="varying") for a in arrays]
    options = Epilogue(call.epilogue.eps, call.epilogue.weight_offset)
    local = Call(epilogue=options, operands=tuple(at), disabled=call.disabled)
    return _tangents_p.bind(*arrays, call=local, moved=tuple(moved), dtype=operands["x"].dtype)


def _in_steps(
    *arrays: jax.Array, call: Call, moved: tuple[str, ...], dtype: Any
) -> list[jax.Array]:
    at = dict(zip(call.operands, arrays, strict=False))
    tangents, z = dict(zip(moved, arrays[len(at) :], strict=True)), at["norm_input"]
    dz = add(*(jnp.broadcast_to(t, z.shape) for name, t in tangents.items() if name != "weight"))
    dy = norm_tangent(call, z, dz, at, tangents)
    assert dz is not None and dy is not None
    return [dz.astype(z.dtype), dy.astype(dtype)]


def _types(z: Any, *_: Any, call: Call, moved: tuple[str, ...], dtype: Any) -> list[Any]:
    return [z.update(weak_type=False), z.update(dtype=dtype, weak_type=False)]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, call: Call, moved: tuple[str, ...], dtype: Any
) -> list[Any]:
    at = dict(zip(call.operands, arrays, strict=False))
    tangents = dict(zip(moved, arrays[len(at) :], strict=True))
    dz, dy = cotangents
    if isinstance(dy, ad.Zero):
        return _composite.transpose(
            _in_steps, cotangents, *arrays, call=call, moved=moved, dtype=dtype
        )
    wanted = {name: t.aval for name, t in tangents.items() if ad.is_undefined_primal(t)}
    totals = tuple(total for name, total in _TOTALS.items() if name in wanted)
    backward = _backward.Backward(epilogue=call.epilogue, disabled=call.disabled, totals=totals)
    if (summed := _notes.SUMS.get(dy)) and (part := summed[1]()) is not None:
        # The kernel sums the parts itself, and the all-reduce that made `dy` is dead code.
        backward, dy = backward.replace(collective=summed[0].collective), part
    operands = {"x": dy} | at | ({} if isinstance(dz, ad.Zero) else {"residual": dz})
    results = _backward.bind(backward.replace(in_place=False), operands)
    found = {n: results[_TOTALS.get(n, "residual")].astype(a.dtype) for n, a in wanted.items()}
    return [None] * len(at) + [found.get(name) for name in moved]


_tangents_p = _composite.primitive("rms_norm_tangents", _in_steps)
_tangents_p.def_impl(_in_steps)
_tangents_p.def_abstract_eval(_types)
mlir.register_lowering(_tangents_p, mlir.lower_fun(_in_steps, multiple_results=True))
ad.primitive_transposes[_tangents_p] = _transpose
