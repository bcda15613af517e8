"""Given how a chain's arrays are sharded: whether it has a sum, and what each device then does."""

import dataclasses
import itertools
import math
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import Arrays, Shape
from jax_custom_ar._fuse import _calls
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._paths import Path
from jax_custom_ar._ir._graph import Miss, dtype, mesh, shape
from jax_custom_ar._ir._program import variables
from jax_custom_ar._ir._row_writer import Operand
from jax_custom_ar._rules._sharding import Layout


@dataclasses.dataclass(frozen=True)
class Placement:
    """Every device adds to whole rows of the sum, and `rows` says which.

    Attributes:
      values: the layout in which the call takes each of `chain.values`.
      by_term: the axes that each term is summed over, and `axes` are all of them.
      scattered: the dimension of those rows that `axes` then share out, in a reduce-scatter.
      residual_split: the axes that split the residual's columns, if each rank adds those that it
        has to its part. The sum then gathers them.
    """

    chain: Chain
    rows: Layout
    values: tuple[Layout, ...]
    by_term: tuple[Axes, ...]
    axes: Axes
    sizes: _split.Sizes
    scattered: int | None = None
    residual_split: Axes = ()

    @property
    def block(self) -> Shape:
        """The shape of a device's part."""
        *leading, columns = self.chain.frame
        counts = (_split.count(axes, self.sizes) for axes in self.rows)
        return (*(size // count for size, count in zip(leading, counts, strict=True)), columns)

    @property
    def nbytes(self) -> int:
        return math.prod(self.block) * self.chain.dtype.itemsize

    @property
    def kept(self) -> Layout:
        """The rows of the results that each device holds."""
        return tuple(a + self.axes * (dim == self.scattered) for dim, a in enumerate(self.rows))

    @property
    def program_inputs(self) -> list[Layout]:
        """Each has the rows of the results, in the dimensions that it has."""
        assert self.chain.rows is not None
        rows, frame = (*self.kept, ()), self.chain.frame
        shapes = (operand.shape_over(frame) for operand in self.chain.rows.operands)
        return [tuple(axes * (n > 1) for axes, n in zip(rows, own, strict=True)) for own in shapes]

    @property
    def results(self) -> list[Layout]:
        rows, frame = (*self.kept, ()), self.chain.frame
        if self.chain.rows:
            return [_split.reshaped(rows, frame, shape(v), self.sizes) for v in self.chain.results]
        return [(*rows, ())[: len(shape(var))] for var in self.chain.results]


Outcome = Sequence[Placement] | Miss
Layouts = Sequence[Layout | None]
_GATHERS = "{} operands are split, and gathering them would add a collective"
_TWICE = "it is a reduce-scatter, and an all-reduce would send twice the bytes"


def of_values(placed: Sequence[Placement]) -> list[Layout]:
    return [layout for own in placed for layout in own.values]


def of_results(placed: Sequence[Placement]) -> list[Layout]:
    return [layout for own in placed for layout in own.results]


def _check_columns(
    chain: Chain, taken: list[Layout | None], results: list[Layout], axes: Axes
) -> None:
    """A call needs whole columns. Raises if gathering those of `taken` is a net loss."""
    residual = results[len(chain.residuals) - 1][-1]
    if not set(residual) <= set(axes):
        raise Miss(f"its result's columns are split over {residual}")
    if residual and not chain.multiplied:
        raise Miss(f"its result's columns are split over {residual}: {_TWICE}")
    if residual and chain.checkpointed:
        raise Miss("its columns are split, and a checkpoint would have to save them whole")
    gathers = sum(layout is None or any(layout[-1:]) for layout in taken)
    statistics = bool(residual) * (1 + chain.pre_norm)
    norm = chain.has_norm and chain.multiplied and bool(results[len(chain.residuals)][-1])
    if gathers > statistics + norm:
        raise Miss(_GATHERS.format(gathers))


def _factors(chain: Chain, terms: Sequence[Layouts]) -> list[Layout | None]:
    pairs = zip(chain.terms, terms, strict=True)
    return [layout for term, own in pairs for layout in own[len(own) - len(term.factors) :]]


def _parts_can_hold_residual(chain: Chain) -> bool:
    """Whether the residual keeps its precision, range and turn if it is added before the sum."""
    if "residual" not in chain.operands or chain.pre_norm:
        return False
    types = {dtype(v) for v in (chain.operands["residual"], *chain.residuals)}
    return types == {chain.dtype} and chain.dtype != jnp.float16


def _with_program(
    placement: Placement, factors: Layouts, operands: Layouts, shown: Sequence[Layout]
) -> Placement:
    """Adds the operands. The program runs on the rows of the sum that XLA would have made."""
    *results, total = shown
    if total[-1]:
        raise Miss(f"its result's columns are split over {total[-1]}: {_TWICE}")
    wanted = placement.program_inputs
    gathers = sum(layout is None or any(layout[-1:]) for layout in factors)
    gathers += sum(
        not (a and _split.is_in_place(a, b)) for a, b in zip(operands, wanted, strict=True)
    )
    # If the results are no more split than the sum, XLA too would have to gather something.
    if gathers > (results == placement.results):
        raise Miss(_GATHERS.format(gathers))
    return dataclasses.replace(placement, values=(*placement.values, *wanted))


def _place(chain: Chain, found: Layouts, results: Layouts, sizes: _split.Sizes) -> Placement:
    terms, operands = _calls.by_term(chain, found)
    known, result = [layout for layout in results if layout is not None], results[0]
    if (
        result is None
        or None in results
        or any(layout is None for term in terms for layout in term)
    ):
        raise Miss("its arrays are split unevenly, or over a part of a mesh axis")
    if chain.total:
        result = _split.reshaped((*known[-1][:-1], ()), shape(chain.total), chain.frame, sizes)
    whole, rows = chain.frame, (*result[:-1], ())
    values: list[Layout] = []
    by_term: list[Axes] = []
    for term, layouts in zip(chain.terms, terms, strict=True):
        own = _split.reshaped(rows, whole, shape(term.mix.result), sizes)
        where = term.mix.place if isinstance(term.mix, Path) else partial(_split.place, term.mix)
        wanted, axes = where(layouts[: len(layouts) - len(term.factors)], own)
        by_term.append(axes)
        values += wanted
        for factor in (shape(value) for _, value in term.factors):
            by_row = math.prod(factor[:-1]) > 1
            values.append(
                _split.reshaped(rows, whole, factor, sizes) if by_row else ((),) * len(factor)
            )
    axes = tuple(axis for axis in sizes if any(axis in own for own in by_term))
    if not axes:
        raise _split.NoSum("nothing that it adds up is split")
    sent = sum(t.dtype.itemsize for t, own in zip(chain.terms, by_term, strict=True) if own)
    if sent < chain.dtype.itemsize:
        raise Miss("a matmul that is added to it would make its parts wider")
    if chain.rows:
        placement = Placement(chain, result[:-1], tuple(values), tuple(by_term), axes, sizes)
        return _with_program(placement, _factors(chain, terms), [*operands.values()], known)
    split = (operands.get("residual") or ((),))[-1]
    if split and {*split} <= {*axes} and _parts_can_hold_residual(chain):
        del operands["residual"]
    else:
        split = ()
    _check_columns(chain, [*_factors(chain, terms), *operands.values()], known, axes)
    added = (*rows[:-1], split)
    for name in chain.operands:
        values.append(() if name in _calls.SCALARS else ((),) if name in _calls.VECTORS else added)
    return Placement(
        chain, result[:-1], tuple(values), tuple(by_term), axes, sizes, residual_split=split
    )


def place(chain: Chain, found: Layouts, results: Layouts, sizes: _split.Sizes) -> Placement:
    """`found` are the layouts of `chain.values`, and `results` those of `chain.shown`."""
    try:
        return _place(chain, found, results, sizes)
    except _split.Scattered as miss:
        scattered, over = miss, set(miss.axes)
    terms, operands = _calls.by_term(chain, found)
    by_row = [*_factors(chain, terms), *operands.values()]
    at = len(results) - 1 if chain.total else 0
    first = results[at]
    if first is None or shape(chain.shown[at]) != chain.frame:
        raise scattered
    if any(over & {*axes} for own in by_row for axes in (own or ())[:-1]):
        raise scattered
    # Each rank's share must be a slice of one dimension, cut by the axes of the sum alone.
    dimension = next(
        (d for d, axes in enumerate(first[:-1]) if {*axes[-len(over) :]} == over), None
    )
    if dimension is None:
        raise scattered
    axes = first[dimension][-len(over) :]
    joined = tuple(own[: -len(over)] if d == dimension else own for d, own in enumerate(first))
    placement = _place(chain, found, [*results[:at], joined, *results[at + 1 :]], sizes)
    if {*placement.axes} != over or placement.residual_split:
        raise scattered
    placement = dataclasses.replace(placement, axes=axes, scattered=dimension)
    terms, operands = _calls.by_term(chain, placement.values)
    if chain.rows:
        operands = dict(zip(operands, placement.program_inputs, strict=True))
    operands |= {"residual": (*placement.kept, ())} if "residual" in operands else {}
    return dataclasses.replace(placement, values=(*itertools.chain(*terms), *operands.values()))


def place_all(
    bundle: Bundle, found: Layouts, results: Layouts, sizes: _split.Sizes
) -> list[Placement]:
    """As `place`, for the chains of one call."""
    placed, no_sum = [], None
    pairs = zip(bundle.by_chain(found), bundle.by_chain(results, "shown"), strict=True)
    for (chain, own), (_, given) in pairs:
        try:
            placed.append(place(chain, own, given, sizes))
        except _split.NoSum as miss:
            no_sum = miss
    if no_sum and not placed:
        raise no_sum
    if no_sum or len({(own.axes, own.scattered is None) for own in placed}) > 1:
        raise Miss("the matmuls of its input are not all summed over the same axes")
    if placed[0].scattered is not None and not bundle.first.reduces:
        raise _split.Scattered(placed[0].axes)
    return placed


def by_types(bundle: Bundle, twins: Container[object] = ()) -> list[Placement]:
    """The placements over explicit axes. `twins` are the values that also come whole."""
    found = [layout for chain in bundle.chains for layout in _typed_values(chain, twins)]
    results = [*map(_split.typed, bundle.shown)]
    return place_all(bundle, found, results, mesh(bundle.results[0]).shape)


def one_by_types(chain: Chain) -> Placement:
    """A chain's placement over explicit axes, whatever shares its call."""
    results = [*map(_split.typed, chain.shown)]
    return place(chain, _typed_values(chain), results, mesh(chain.results[0]).shape)


def _typed_operand(operand: Operand, frame: Shape) -> Layout:
    """Its layout once it is laid over the frame."""
    own, wanted = shape(operand.value), operand.shape_over(frame)
    layout = _split.typed(operand.value)
    if not any(layout):
        return ((),) * len(wanted)
    if [n for n in own if n > 1] != [n for n in wanted if n > 1]:
        raise Miss("an operand is split, and has another shape than the rows")
    return _split.reshaped(layout, own, wanted, mesh(operand.value).shape)


def _typed_values(chain: Chain, twins: Container[object] = ()) -> list[Layout]:
    found = [*map(_split.typed, chain.values)]
    if chain.rows:
        first = len(found) - len(chain.operands)
        return [*found[:first], *(_typed_operand(own, chain.frame) for own in chain.rows.operands)]
    residual = variables([chain.operands["residual"]] if "residual" in chain.operands else [])
    expected = chain.has_whole_residual and not _parts_can_hold_residual(chain)
    if expected or any(var in twins for var in residual):
        place_of = len(found) - len(chain.operands) + [*chain.operands].index("residual")
        found[place_of] = (*found[place_of][:-1], ())
    return found


def _part(placement: Placement, blocks: Sequence[jax.Array]) -> tuple[jax.Array, Arrays]:
    """What a device adds to a chain's sum, and the chain's operands."""
    chain, parts = placement.chain, []
    terms, operands = _calls.by_term(chain, blocks)
    layouts = _calls.by_term(chain, placement.values)[0]
    for term, own, sharding, axes in zip(
        chain.terms, terms, layouts, placement.by_term, strict=True
    ):
        taken = len(term.inputs)
        part = _split.part(term.step, own[:taken], sharding)
        part = _calls.scaled(term, part, own[taken:], placement.block)
        parts.append(_calls.on_first_rank(part, tuple(a for a in placement.axes if a not in axes)))
    if split := placement.residual_split:
        columns = operands.pop("residual")
        start = lax.axis_index(split) * columns.shape[-1]
        padded = jnp.zeros_like(columns, shape=placement.block)
        part = lax.dynamic_update_slice_in_dim(padded, columns, start, -1)
        parts.append(_calls.on_first_rank(part, tuple(a for a in placement.axes if a not in split)))
    return _calls.one_part(chain, parts), operands


def _as_block(sizes: _split.Sizes, value: Any, var: Var, layout: Layout) -> jax.Array:
    pairs = zip(shape(var), layout, strict=True)
    return value.reshape([n // _split.count(axes, sizes) for n, axes in pairs])


def on_device(
    job: _calls.Job, placed: Sequence[Placement], *blocks: jax.Array
) -> list[jax.Array | None]:
    """The blocks of the bundle's results, from those of its prepared values."""
    own = (own for _, own in job.bundle.by_chain(blocks))
    parts, operands = zip(*map(_part, placed, own), strict=True)
    if placed[0].residual_split:  # A strategy may quantise a layer's update, but not the stream.
        job = dataclasses.replace(job, lossless=True)
    if placed[0].scattered is not None:
        job = dataclasses.replace(job, scattered=tuple(own.scattered or 0 for own in placed))
    if len(parts) == 1:
        found = _calls.results(job, parts[0], placed[0].axes, operands[0])
    else:
        found = _calls.shared_results(job, parts, placed[0].axes, operands)
    if job.bundle.first.rows:
        found = [
            *map(partial(_as_block, placed[0].sizes), found, job.bundle.results, placed[0].results)
        ]
    pairs = zip(found, job.bundle.results, strict=True)
    return [None if value is None else value.astype(dtype(var)) for value, var in pairs]
