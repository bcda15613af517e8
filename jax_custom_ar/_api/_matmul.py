"""`matmul_all_reduce_rms_norm` and `matmul_rms_norm`."""

from collections.abc import Mapping
from typing import Any, Unpack

import jax
from jax.typing import ArrayLike

from jax_custom_ar._base._axes import AxisName, resolve_axes
from jax_custom_ar._call._arguments import FLOATS, Arrays, array, expect_dtype, expect_shape, flag
from jax_custom_ar._call._call import Call, norm_output
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Options
from jax_custom_ar._call._matmul_call import MatmulCall, matmul
from jax_custom_ar._call._quant import NormOutput
from jax_custom_ar._rules import _matmul_call
from jax_custom_ar._rules._dispatch import dispatch


def _weight(label: str, value: Any, a: Any, transposed: bool) -> jax.Array:
    weight, depth = array(label, value), a.shape[-1]
    form = f"[columns, {depth}]" if transposed else f"[{depth}, columns]"
    fits = weight.ndim == 2 and weight.shape[transposed] == depth
    expect_shape(label, weight, fits, f"it multiplies rows of {depth}; pass {form}")
    expect_dtype(label, weight, a.dtype)
    return weight


def next_weights(call: Call, then: Any, x: Any, transposed: bool) -> tuple[Arrays, Any]:
    """The operands for a caller's `then`, and its structure. `x` is the type of `a @ w`."""
    leaves, tree = jax.tree.flatten_with_path(then)
    assert call.epilogue is not None
    if leaves and (call.epilogue.wide_norm or "norm" not in call.results):
        raise ValueError(
            "then multiplies the norm in the dtype of a; leave out norm_dtype, and with quant "
            "pass keep_norm=True"
        )
    labelled = ((f"then{jax.tree_util.keystr(path)}", leaf) for path, leaf in leaves)
    return MatmulCall.named(_weight(label, leaf, x, transposed) for label, leaf in labelled), tree


def _between_matmuls(
    given: tuple[ArrayLike, ArrayLike, Any],
    transposed: tuple[bool, bool],
    collective: Collective | None,
    options: Mapping[str, Any],
) -> tuple[NormOutput, Any]:
    first, second = map(flag, ("w_transposed", "then_transposed"), transposed)
    a = array("a", given[0])
    expect_dtype("a", a, *FLOATS)
    expect_shape("a", a, a.ndim > 0, "a matmul needs [..., k]")
    w = _weight("w", given[1], a, first)
    call, operands = Call.read(a, collective, options)
    row = jax.ShapeDtypeStruct((w.shape[not first],), a.dtype)
    weights, tree = next_weights(call, given[2], row, second)
    del operands["x"]
    if "residual" not in call.results:  # which is then the first matmul's result
        x = matmul(a, w, first)
        results = dispatch(call, operands | {"x": x})
        following = [matmul(results["norm"], weight, second) for weight in weights.values()]
        return norm_output(results, x), tree.unflatten(following)
    matmul_call = MatmulCall.around(call, first, second).of(weights)
    results = _matmul_call.bind(matmul_call, {"a": a, "w": w} | operands | weights)
    return norm_output(results), tree.unflatten(map(results.get, matmul_call.next_results.values()))


def matmul_all_reduce_rms_norm(
    a: ArrayLike,
    w: ArrayLike,
    axis_name: AxisName,
    *,
    then: Any = None,
    w_transposed: bool = False,
    then_transposed: bool = False,
    strategy: str = "auto",
    **options: Unpack[Options],
) -> tuple[NormOutput, Any]:
    """`out = all_reduce_rms_norm(a @ w, ...)`, and `out.norm` times each weight of `then`.

    At decode sizes all of it is one call, which loads those weights while it waits for the link.
    It returns `out`, and the matmuls' results in the structure of `then`.

    Args:
      a: this rank's `[..., k]`.
      w: this rank's `[k, h]`, in the dtype of `a`, as every weight is.
      axis_name: a `shard_map` or `vmap` axis, or a tuple of them.
      then: this rank's `[h, n]`, or a pytree of such, as `(query, key, value)` is.
      w_transposed: `w` is `[h, k]`, as PyTorch stores it.
      then_transposed: each of `then` is `[n, h]`.
      strategy: how the ranks exchange their data; see docs/strategies.md.
      **options: the keywords of `rms_norm`.
    """
    axes, world = resolve_axes(axis_name)
    if not axes:
        raise ValueError("axis_name is empty; name an axis, or call matmul_rms_norm")
    collective = Collective.read(axes, world, strategy)
    return _between_matmuls((a, w, then), (w_transposed, then_transposed), collective, options)


def matmul_rms_norm(
    a: ArrayLike,
    w: ArrayLike,
    *,
    then: Any = None,
    w_transposed: bool = False,
    then_transposed: bool = False,
    **options: Unpack[Options],
) -> tuple[NormOutput, Any]:
    """`matmul_all_reduce_rms_norm` without the sum over ranks, for use under plain `jit`."""
    return _between_matmuls((a, w, then), (w_transposed, then_transposed), None, options)
