"""What each rank runs in the place of a chain."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_custom_ar._base._axes import Axes, resolve_axes
from jax_custom_ar._call._arguments import Arrays, Shape
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._quant import FP8, DynamicFP8
from jax_custom_ar._call._rounding import rounded
from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._fp8 import LIMIT
from jax_custom_ar._fuse.match._sums import Term
from jax_custom_ar._ir._graph import dtype, shape
from jax_custom_ar._planner._exchanges import Halves, has_no_owners
from jax_custom_ar._rules import _row_call
from jax_custom_ar._rules._dispatch import dispatch
from jax_custom_ar._rules._transposes import retype

SCALARS = ("scale", "eps")
VECTORS = ("bias", "pre_weight", "weight", "norm_bias")
_F32 = jnp.float32


@dataclasses.dataclass(frozen=True)
class Job:
    """Chains, and how they are called.

    Attributes:
      keep_norm: whether anything uses a norm itself.
      scattered: for each chain, the dimension that the ranks share out, if the partitioner does.
      gathered: the places among the results of those that all ranks then get again.
    """

    bundle: Bundle
    strategy: str
    keep_norm: bool
    lossless: bool = False
    scattered: tuple[int, ...] = ()
    gathered: frozenset[int] = frozenset()


def scoped(scope: str, call: Callable[..., Any], *args: Any) -> Any:
    with jax.named_scope(scope):
        return call(*args)


def by_term(chain: Chain, values: Sequence[Any]) -> tuple[list[list[Any]], dict[str, Any]]:
    """Something for each of `chain.values`, as a list for each term and the operands by name."""
    rest: Iterator[Any] = iter(values)
    terms = [[next(rest) for _ in term.values] for term in chain.terms]
    return terms, dict(zip(chain.operands, rest, strict=True))


def prepared(bundle: Bundle, values: Sequence[Any]) -> list[jax.Array]:
    """`bundle.values`, with the operands in the shapes and dtypes that the call takes."""
    return [array for chain, own in bundle.by_chain(values) for array in _prepared(chain, own)]


def _prepared(chain: Chain, values: Sequence[Any]) -> list[jax.Array]:
    terms, operands = by_term(chain, [*map(jnp.asarray, values)])
    parts, z = [array for term in terms for array in term], chain.residuals[-1]
    if chain.rows:
        return [*parts, *chain.rows.inputs([*operands.values()], chain.frame).values()]
    for name, array in operands.items():
        if name in SCALARS:
            operands[name] = array.astype(_F32).reshape(())
            continue
        # A float32 addition makes a float32 stream, even from a narrow residual.
        wide = array.dtype != chain.dtype or (name not in VECTORS and dtype(z) != chain.dtype)
        array = array.astype(_F32 if wide else chain.dtype)
        operands[name] = array.ravel() if name in VECTORS else jnp.broadcast_to(array, shape(z))
    return [*parts, *operands.values()]


def scaled(term: Term, part: jax.Array, rest: Sequence[jax.Array], rows: Shape) -> jax.Array:
    """A rank's part of a term in the shape of its `rows`. `rest` are the weights and factors."""
    weights, factors = rest[: len(term.mix.weights)], rest[len(term.mix.weights) :]
    part = term.mix.of_part(part, weights)
    if not term.factors:
        return part.reshape(rows)
    part = part.reshape(-1, rows[-1]).astype(_F32)
    for (name, _), factor in zip(term.factors, factors, strict=True):
        factor = factor.astype(_F32).reshape(-1, math.prod(factor.shape[-1:]))
        part = part * factor if name == "mul" else part / factor
    return part.reshape(rows)


def one_part(chain: Chain, parts: Sequence[jax.Array]) -> jax.Array:
    total = (
        parts[0] if len(parts) == 1 else functools.reduce(jnp.add, (p.astype(_F32) for p in parts))
    )
    return total.astype(chain.dtype)


def half(halves: Halves, axes: Axes, strategy: str, world: int = 0) -> Collective:
    """A reduce-scatter or an all-gather, by `strategy` if that has one.

    Args:
      world: the number of ranks, where the axes are not bound.
    """
    strategy = "deterministic" if has_no_owners(strategy) else strategy
    ranks = Collective.read(axes, world or resolve_axes(axes)[1], strategy)
    return dataclasses.replace(ranks.lossless(), halves=halves)


def _collective(job: Job, axes: Axes) -> Collective | None:
    if not axes:
        return None
    named = Collective.read(*resolve_axes(axes), job.strategy)
    # Any other sum may be a gradient.
    lossless = job.lossless or not all(chain.has_norm for chain in job.bundle.chains)
    if (first := job.bundle.first).scatters or job.scattered:
        (dimension,) = job.scattered or [first.terms[0].step.params["scatter_dimension"]]
        ranks = half("both" if job.gathered else "scatter", axes, job.strategy)
        rejoins = bool(job.gathered)
        return dataclasses.replace(ranks, dimension=dimension, rejoins=rejoins, invariant=rejoins)
    return dataclasses.replace(named.lossless() if lossless else named, stands_in=True)


def _squares(chain: Chain, z: jax.Array) -> list[jax.Array]:
    return [jnp.square(z.astype(dtype(squares))).sum(-1) for squares in chain.squares]


def shared_results(
    job: Job, parts: Sequence[jax.Array], axes: Axes, operands: Sequence[Arrays]
) -> list[jax.Array | None]:
    """The values of the results of several chains, whose parts are the rows of one call.

    The call has one weight for all its rows, so theirs come after it.
    """
    shares = resolve_axes(axes)[1] if job.scattered else 1
    dimensions = job.scattered or (0,) * len(parts)
    parts = [*map(jnp.moveaxis, parts, dimensions, [0] * len(parts))]
    rows = [part.reshape(shares, -1, part.shape[-1]) for part in parts]
    options = {"eps": (job.bundle.first.options or {})["eps"], "norm_dtype": _F32}
    collective = _collective(dataclasses.replace(job, scattered=(0,) * bool(job.scattered)), axes)
    out = dispatch(*Call.read(jnp.concatenate(rows, 1), collective, options))
    ends = [*itertools.accumulate(own.shape[1] for own in rows)][:-1]

    def taken_apart(name: str) -> Iterator[jax.Array]:
        for own, part, to in zip(jnp.split(out[name][0], ends), parts, dimensions, strict=True):
            yield jnp.moveaxis(own.reshape(-1, *part.shape[1:]), 0, to)

    sums, norms = map(taken_apart, ("residual", "norm"))
    values: list[jax.Array | None] = []
    for chain, z, y, own in zip(job.bundle.chains, sums, norms, operands, strict=True):
        if chain.options and "weight" in own:
            gain = chain.options["weight_offset"] + own["weight"].astype(_F32)
            y = rounded(y, chain.dtype).astype(_F32) if chain.options["round_before_weight"] else y
            y = y * lax.broadcast_to_rank(gain, y.ndim)
        values += [z] * len(chain.residuals) + [y] * len(chain.norms) + _squares(chain, z)
    return values


def results(job: Job, x: jax.Array, axes: Axes, operands: Arrays) -> list[jax.Array | None]:
    """The values of one chain's results, from this rank's part `x`. With no axes it is the sum."""
    (chain,), collective = job.bundle.chains, _collective(job, axes)
    if chain.rows:
        program = chain.rows.program.gathering({f"out{chain.rows.places[i]}" for i in job.gathered})
        call = RowCall.after(Call.read(x, collective, None)[0], program)
        stored = [*_row_call.bind(call, operands | {"x": x}).values()]
        return [stored[place] for place in chain.rows.places]
    if chain.options is None:
        total = dispatch(*Call.read(x, collective, None))["sum"]
        for other in operands.values():
            total = total.astype(other.dtype) + other
        return [total]
    options = chain.options | operands | {"pre_norm": chain.pre_norm}
    if fp8 := chain.fp8:
        scale = options.pop("scale", 1.0)
        given = FP8(1 / scale if fp8.inverse else scale)
        dynamic = DynamicFP8(fp8.group, min_scale=fp8.floor / LIMIT)
        options |= {"quant": given if fp8.largest is None else dynamic}
        options |= {"keep_norm": job.keep_norm}
    out = dispatch(*Call.read(x, collective, options))
    values = [out.get("residual", x)] * len(chain.residuals) + [out.get("norm")] * len(chain.norms)
    if fp8:
        rows = out["quant"].shape[:-1]
        found = [out["quant"], *([out["scales"] * LIMIT] if "scales" in out else [])]
        pairs = zip(found, fp8.results, strict=True)
        values += [value.reshape(*rows, *shape(var)[len(rows) :]) for value, var in pairs]
    return [*values, *_squares(chain, out.get("residual", x))]


def written_part(chain: Chain, terms: Sequence[Sequence[jax.Array]]) -> jax.Array:
    """What a rank adds to a chain whose sums are `psum`s."""
    rows = shape(chain.terms[0].inputs[0]) if chain.scatters else chain.frame
    pairs = zip(chain.terms, terms, strict=True)
    return one_part(chain, [scaled(term, x, rest, rows) for term, (x, *rest) in pairs])


def in_place_of_psum(job: Job, *values: Any) -> list[jax.Array | None]:
    """The chain's results from `chain.values`."""
    (chain,) = job.bundle.chains
    terms, operands = by_term(chain, _prepared(chain, values))
    axes = chain.terms[0].axes

    def on_rank(parts: list[jax.Array], axes: Axes) -> list[jax.Array | None]:
        own = [[part, *term[1:]] for part, term in zip(parts, terms, strict=True)]
        return results(job, written_part(chain, own), axes, operands)

    parts = [term[0] for term in terms]
    if axes and isinstance(axes[0], int):
        axis = object()
        found = jax.vmap(lambda own: on_rank(own, (axis,)), axes[0], None, axis_name=axis)(parts)
    else:
        found = on_rank(parts, axes)
    pairs = zip(found, chain.results, strict=True)
    return [None if y is None else retype(y.reshape(shape(var)), var.aval) for y, var in pairs]


def on_first_rank(part: jax.Array, axes: Axes) -> jax.Array:
    """A value that every rank along `axes` holds, as parts that sum to it."""
    return jnp.where(lax.axis_index(axes) == 0, part, 0) if axes else part
