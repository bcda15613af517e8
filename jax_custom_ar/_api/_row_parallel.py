"""A row-parallel matmul and the fused call after it, for programs without `shard_map`."""

import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_custom_ar._api._matmul import next_weights
from jax_custom_ar._base._axes import Axes, AxisName, as_axes, entry_axes
from jax_custom_ar._call._arguments import FLOATS, Arrays, expect_shape, given
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Options
from jax_custom_ar._call._matmul_call import MatmulCall
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._rules import _matmul_call, _sharding
from jax_custom_ar._rules._primitives import bind
from jax_custom_ar._rules._sharding import Layout, partition

_Mesh = Mesh | AbstractMesh


def _size(mesh: _Mesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _default_rows(a: jax.Array, leading: int, mesh: _Mesh, axes: Axes) -> Layout:
    """Explicit axes stay where they are. Each automatic one takes the first dimension it fits."""
    rows = [
        tuple(x for x in entry if x not in axes) for entry in _sharding.typed_layout(a)[:leading]
    ]
    for axis in mesh.auto_axes:
        fits = (d for d, used in enumerate(rows) if a.shape[d] % _size(mesh, (*used, axis)) == 0)
        if axis not in axes and (dim := next(fits, None)) is not None:
            rows[dim] += (axis,)
    return tuple(rows)


def _given_rows(row_spec: PartitionSpec, shape: tuple[int, ...], mesh: _Mesh, axes: Axes) -> Layout:
    if not isinstance(row_spec, PartitionSpec):
        raise TypeError(f"row_spec is {row_spec!r}; pass a PartitionSpec or None")
    rows = tuple(map(entry_axes, row_spec)) + ((),) * (len(shape) - len(row_spec))
    others = tuple(axis for axis in mesh.axis_names if axis not in axes)
    known = len(rows) <= len(shape) and all(axis in others for entry in rows for axis in entry)
    if not known or any(n % _size(mesh, entry) for n, entry in zip(shape, rows, strict=False)):
        raise ValueError(
            f"row_spec is {row_spec}; it must split the leading dimensions {shape} of a "
            f"evenly, over some of the axes {others}"
        )
    return rows


def _residual_rows(shape: tuple[int, ...], rows: Layout, mesh: _Mesh, axes: Axes) -> Layout:
    """The layout in which each rank holds exactly the rows that `split_rows` would give it."""
    own = [n // _size(mesh, entry) for n, entry in zip(shape, rows, strict=False)]
    dim = next((d for d, n in enumerate(own) if n > 1), 0)
    if not own or own[dim] % _size(mesh, axes):
        raise ValueError(
            f"shard_residual=True, but each group's rows have shape {tuple(own)}; the first of "
            f"those sizes above 1 must be a multiple of its {_size(mesh, axes)} ranks"
        )
    return (*rows[:dim], rows[dim] + axes, *rows[dim + 1 :])


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4, 5))
def _row_parallel(
    call: Call, arrays: Arrays, mesh: _Mesh, rows: Layout, precision: Any, dtype: Any
) -> Arrays:
    shape = (*arrays["a"].shape[: len(rows)], arrays["w"].shape[-1])
    kept = _residual_rows(shape, rows, mesh, call.axes) if call.ranks.shard_residual else rows
    layouts = {
        "a": partition((*rows, call.axes)),
        "w": partition((call.axes,)),
        "residual": partition(kept),
    }
    for weight, result in call.next_results.items() if isinstance(call, MatmulCall) else ():
        layouts |= {weight: partition(((), call.axes)), result: partition((*rows, call.axes))}

    def with_matmuls(call: MatmulCall, own: Arrays) -> Arrays:
        a, w = own["a"], own["w"]
        if a.dtype == w.dtype == dtype != jnp.float32 and "w_scale" not in own and kept == rows:
            flat = {"a": a.reshape(*a.shape[: len(rows)], -1), "w": w.reshape(-1, shape[-1])}
            return _matmul_call.bind(call, own | flat)
        results = one_device(
            call.inner, {k: v for k, v in own.items() if k not in call.next_results}
        )
        multiply = functools.partial(jnp.matmul, results["norm"], precision=precision)
        return results | {result: multiply(own[name]) for name, result in call.next_results.items()}

    def one_device(call: Call, own: Arrays) -> Arrays:
        if isinstance(call, MatmulCall):
            return with_matmuls(call, own)
        operands = dict(own)
        a, w = (operands.pop(name).astype(dtype) for name in "aw")
        scale = operands.pop("w_scale", None)
        # The scale goes on before rounding, because the codes' matmul may overflow float16.
        wide = None if scale is None else jnp.float32
        x = jnp.tensordot(a, w, w.ndim - 1, precision=precision, preferred_element_type=wide)
        if scale is not None:
            x *= scale.astype(jnp.float32).reshape(*[1] * len(rows), -1)
        operands["x"] = x.astype(dtype)
        if not call.ranks.shard_residual:
            return bind(call, operands)
        if "residual" in operands:
            operands["residual"] = operands["residual"].reshape(-1, shape[-1])
        results = bind(call, operands)
        block = [n // _size(mesh, entry) for n, entry in zip(shape, kept, strict=False)]
        return results | {"residual": results["residual"].reshape(*block, shape[-1])}

    # With every axis manual a rank knows its id, which the kernel needs.
    return _sharding.map_rows(one_device, call, arrays, mesh, rows, layouts, mesh.axis_names)


def _find_mesh(mesh: _Mesh | None, arrays: Arrays) -> _Mesh:
    if manual := jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"row_parallel takes whole arrays, but is inside a shard_map over {manual}; "
            "call all_reduce_rms_norm(a @ w, ...) there"
        )
    if mesh is None and (mesh := _sharding.mesh_of(arrays)).empty:
        raise ValueError("mesh is None and no argument is on one; pass mesh=, or use jax.set_mesh")
    return mesh


def _result_type(a: jax.Array, w: jax.Array, dtype: DTypeLike | None) -> jax.ShapeDtypeStruct:
    leading = a.ndim - w.ndim + 1
    if w.ndim < 2 or leading < 0 or a.shape[leading:] != w.shape[:-1]:
        raise ValueError(
            f"a has shape {a.shape} and w has {w.shape}; "
            "pass [..., k] and [k, h], or [..., heads, d] and [heads, d, h]"
        )
    if dtype is None:
        values = [x.dtype for x in (a, w) if x.dtype.itemsize > 1]
        dtype = functools.reduce(jnp.promote_types, values) if values else jnp.bfloat16
    if jnp.dtype(dtype) not in FLOATS:
        raise TypeError(f"a @ w has dtype {jnp.dtype(dtype)}; use bfloat16, float16 or float32")
    return jax.ShapeDtypeStruct((*a.shape[:leading], w.shape[-1]), dtype)


def row_parallel(
    a: ArrayLike,
    w: ArrayLike,
    axis_name: AxisName,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    row_spec: PartitionSpec | None = None,
    precision: lax.PrecisionLike = None,
    w_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    shard_residual: bool = False,
    strategy: str = "auto",
    then: Any = None,
    **options: Unpack[Options],
) -> Any:
    """`all_reduce_rms_norm` of `a @ w`, on whole arrays over automatic or explicit mesh axes.

    It returns a `NormOutput`, and with `then` the pair of that and the next matmuls' results.

    Args:
      a: `[..., k]`, or `[..., heads, d]`, with `k` or `heads` split over `axis_name`.
      w: `[k, h]`, or `[heads, d, h]`, split likewise. It may hold FP8 or int8 codes.
      axis_name: the tensor-parallel mesh axis, or a tuple of axes.
      mesh: the default is that of `jax.set_mesh`, or else the one that the arguments are on.
      row_spec: how the other axes split the leading dimensions of `a`. By default explicit axes
        are read from its type, and each automatic one splits the first dimension that it divides.
      precision: of the matmul.
      w_scale: a scalar or `[h]`, which dequantises `w`.
      dtype: `a` and `w` are cast to it. By default that is the wider of their dtypes, other than
        codes, and a narrower residual, bias or weight is widened to it.
      shard_residual: the residual keeps its shape, and its rows are also split over `axis_name`.
      strategy: how the ranks exchange their data; see docs/strategies.md.
      then: `[h, n]` with `n` split over `axis_name`, or a pytree of such, to multiply the norm by.
        At decode sizes all of it is one call, as in `matmul_all_reduce_rms_norm`.
      **options: the other keywords of `all_reduce_rms_norm`.
    """
    a, w = jnp.asarray(a), jnp.asarray(w)
    x = _result_type(a, w, dtype)
    call, operands = Call.read(a, None, options)
    del operands["x"]
    if x.dtype == jnp.float32:
        operands = {
            k: v.astype(jnp.float32) if v.dtype in FLOATS else v for k, v in operands.items()
        }
    call.result_types(operands | {"x": x})
    arrays = {"a": a, "w": w} | operands | given("", w_scale=w_scale)
    if (scale := arrays.get("w_scale")) is not None:
        rule = f"w has {w.shape[-1]} columns; pass a scalar, or one scale per column"
        by_column = scale.shape[-1:] == w.shape[-1:] == (scale.size,)
        expect_shape("w_scale", scale, scale.size == 1 or by_column, rule)

    mesh = _find_mesh(mesh, arrays)
    world = Groups.of_mesh(mesh, axis_name).world
    axes = as_axes(axis_name)
    if len(w) % world:
        raise ValueError(f"w has {len(w)} rows, but {world} ranks share them; pass a multiple")
    if row_spec is None:
        rows = _default_rows(a, x.ndim - 1, mesh, axes)
    else:
        rows = _given_rows(row_spec, x.shape[:-1], mesh, axes)
    call = call.replace(collective=Collective.read(axes, world, strategy, shard_residual))
    if then is None:
        return norm_output(_row_parallel(call, arrays, mesh, rows, precision, x.dtype))
    weights, tree = next_weights(call, then, x, False)
    for weight in weights.values():
        rule = f"{world} ranks share its columns; pass a multiple"
        expect_shape("then", weight, weight.shape[1] % world == 0, rule)
    matmul_call = MatmulCall.around(call, False, False).of(operands | weights)
    results = _row_parallel(matmul_call, arrays | weights, mesh, rows, precision, x.dtype)
    return norm_output(results), tree.unflatten(map(results.get, matmul_call.next_results.values()))
