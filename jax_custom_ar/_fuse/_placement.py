"""Given how a chain's arrays are sharded: whether it has a sum, and what each device then does."""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import Arrays, Shape
from jax_custom_ar._fuse import _calls
from jax_custom_ar._fuse._asking import Layouts, Outputs
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._paths import Path
from jax_custom_ar._ir._graph import Miss, dtype, mesh, shape
from jax_custom_ar._ir._program import variables
from jax_custom_ar._ir._row_steps import size
from jax_custom_ar._ir._row_writer import Operand
from jax_custom_ar._planner._exchanges import Halves
from jax_custom_ar._rules._sharding import Layout


@dataclasses.dataclass(frozen=True)
class Placement:
    """Every device adds to whole rows of the sum, and `rows` says which.

    Attributes:
      values: the layout in which the call takes each of `chain.values`.
      by_term: the axes that each term is summed over, and `axes` are all of them.
      scattered: the dimension that `axes` then share out, in a reduce-scatter. For a plain sum it
        may be that of the columns.
      gathered: the places among the results of those that the call then gathers again.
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
    gathered: frozenset[int] = frozenset()
    residual_split: Axes = ()

    @property
    def block(self) -> Shape:
        """The shape of a device's part."""
        *leading, columns = self.chain.frame
        counts = (_split.count(axes, self.sizes) for axes in self.rows)
        return (*(size // count for size, count in zip(leading, counts, strict=True)), columns)

    @property
    def halves(self) -> Halves:
        return "both" if self.scattered is None or self.gathered else "scatter"

    @property
    def kept(self) -> Layout:
        """The rows that each device finishes."""
        return tuple(a + self.axes * (dim == self.scattered) for dim, a in enumerate(self.rows))

    @property
    def columns(self) -> Axes:
        return self.axes * (self.scattered == len(self.rows))

    @property
    def program_inputs(self) -> list[Layout]:
        """Each has the rows of the results, in the dimensions that it has."""
        assert self.chain.rows is not None
        rows, frame = (*self.kept, ()), self.chain.frame
        shapes = (operand.shape_over(frame) for operand in self.chain.rows.operands)
        return [_split.where_it_varies(rows, own) for own in shapes]

    @property
    def results(self) -> list[Layout]:
        def layout(index: int, var: Var) -> Layout:
            rows = (*(self.rows if index in self.gathered else self.kept), self.columns)
            if not self.chain.rows:
                return rows[: len(shape(var))]
            if index in self.chain.totals:
                return ((),) * len(shape(var))
            return _split.reshaped(rows, self.chain.frame, shape(var), self.sizes)

        return [*itertools.starmap(layout, enumerate(self.chain.results))]


Outcome = Sequence[Placement] | Miss
# By their places among the results, the layouts in which matmuls would read them.
Twins = Mapping[int, Layout | None]
_GATHERS = "{} operands are split, and gathering them would add a collective"
_TWICE = "it is a reduce-scatter, and an all-reduce would send twice the bytes"


def of_values(placed: Sequence[Placement]) -> list[Layout]:
    return [layout for own in placed for layout in own.values]


def of_results(placed: Sequence[Placement]) -> list[Layout]:
    return [layout for own in placed for layout in own.results]


def of_twins(outputs: Outputs, layouts: Layouts) -> Twins:
    pairs = zip(outputs, layouts, strict=True)
    return {index: layout for (index, form), layout in pairs if form == "gathered"}


def _check_columns(
    chain: Chain, taken: list[Layout | None], results: list[Layout], axes: Axes
) -> None:
    """A call needs whole columns. Raises if gathering those of `taken` is a net loss."""
    residual = results[len(chain.residuals) - 1][-1]
    if not set(residual) <= set(axes):
        raise Miss(f"its result's columns are split over {residual}")
    if residual and not chain.multiplied:
        raise Miss(f"its result's columns are split over {residual}: {_TWICE}")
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
    if gathers > all(map(_split.is_in_place, results, placement.results)):
        raise Miss(_GATHERS.format(gathers))
    return dataclasses.replace(placement, values=(*placement.values, *wanted))


def _with_operands(
    placement: Placement,
    factors: Layouts,
    operands: dict[str, Any],
    results: list[Layout],
    shares_columns: bool,
) -> Placement:
    """As `_with_program`, for any other chain."""
    chain, axes = placement.chain, placement.axes
    alone = not chain.has_epilogue and placement.scattered is None and shares_columns
    if alone and {*results[0][-1]} == {*axes} and not any(map(any, filter(None, factors))):
        placement = dataclasses.replace(
            placement, axes=results[0][-1], scattered=len(results[0]) - 1
        )
        return dataclasses.replace(
            placement, values=(*placement.values, *placement.results * len(operands))
        )
    split = (operands.get("residual") or ((),))[-1]
    in_parts = placement.scattered is None and _parts_can_hold_residual(chain)
    split = split if in_parts and {*split} <= {*axes} else ()
    taken = [own for name, own in operands.items() if not (split and name == "residual")]
    _check_columns(chain, [*factors, *taken], results, axes)
    small = dict.fromkeys(_calls.SCALARS, ()) | dict.fromkeys(_calls.VECTORS, ((),))
    own = (small.get(name, (*placement.kept, split)) for name in chain.operands)
    return dataclasses.replace(placement, values=(*placement.values, *own), residual_split=split)


def _place_terms(
    chain: Chain, terms: Sequence[Layouts], kept: Layout, sizes: _split.Sizes
) -> Placement:
    """The parts of a sum of which each device is to have the rows `kept`."""
    whole, rows = chain.frame, (*kept, ())
    values: list[Layout] = []
    by_term: list[Axes] = []
    for term, layouts in zip(chain.terms, terms, strict=True):
        own = _split.reshaped(rows, whole, shape(term.mix.result), sizes)
        where: Any = (
            term.mix.place if isinstance(term.mix, Path) else partial(_split.place, term.mix)
        )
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
    return Placement(chain, kept, tuple(values), tuple(by_term), axes, sizes)


def _rows_of(chain: Chain, value: Var, layout: Layout, sizes: _split.Sizes) -> Layout:
    """The rows of the frame that a device has, given its block of one of the chain's values."""
    return _split.reshaped((*layout[:-1], ()), shape(value), chain.frame, sizes)[:-1]


def _shares(
    chain: Chain, operands: Layouts, shown: Sequence[Layout], sizes: _split.Sizes
) -> Iterator[Layout]:
    """The rows that each device has of the sum, and then of each other array that is as large."""
    pairs = [*zip(chain.shown, shown, strict=True)]
    var, layout = pairs.pop(-1 if chain.total else 0)
    yield _rows_of(chain, var, layout, sizes)
    for var, layout in pairs:
        if shape(var) == chain.frame:
            yield layout[:-1]
    for value, found in zip(chain.operands.values(), operands, strict=True):
        if found and len(found) == len(chain.frame) and size(value) == math.prod(chain.frame):
            yield found[:-1]


def _scatter(
    chain: Chain, terms: Sequence[Layouts], kept: Layout, over: Axes, sizes: _split.Sizes
) -> Placement | None:
    """The reduce-scatter that leaves each device the rows `kept`, if there is one."""
    by_row = (axes for own in _factors(chain, terms) for axes in (own or ())[:-1])
    # Each rank's share must be a slice of one dimension, cut by the axes of the sum alone.
    if not {*over}.isdisjoint(sum(by_row, ())) or not (cut := _split.last_cut(kept, over)):
        return None
    placement = _place_terms(chain, terms, cut.joined, sizes)
    if {*placement.axes} != {*over}:
        return None
    return dataclasses.replace(placement, axes=cut.axes, scattered=cut.dimension)


def _place_sum(
    chain: Chain, terms: Sequence[Layouts], shares: Iterator[Layout], sizes: _split.Sizes
) -> Placement:
    """If anything after the sum is split over its axes, the rest is best split too."""
    first = next(shares)
    try:
        whole = _place_terms(chain, terms, first, sizes)
    except _split.Scattered as miss:
        if scattered := _scatter(chain, terms, first, miss.axes, sizes):
            return scattered
        raise
    found = (_scatter(chain, terms, kept, whole.axes, sizes) for kept in shares)
    return next((own for own in found if own and own.rows == whole.rows), whole)


def _gathering(placement: Placement, results: Sequence[Layout], twins: Twins) -> Placement:
    """The reduce-scatter also gathers the results that are wanted with all their rows.

    XLA makes an array whole as soon as any reader likes it so, and takes the gather back if all
    then slice it. So of several such arrays, only those that a matmul reads are gathered here.
    """
    chain, every = placement.chain, range(len(placement.chain.results))
    whole = dataclasses.replace(placement, gathered=frozenset(every)).results
    large = (i for i in every if size(chain.results[i]) == math.prod(chain.frame))
    wanted = {i for i in large if whole[i] == results[i]}
    wanted = {i for i in every if whole[i] == twins.get(i)} | (
        wanted if len(wanted) == 1 else set()
    )
    groups = (group for group in chain.gathered_together if wanted.intersection(group))
    return dataclasses.replace(placement, gathered=frozenset().union(*groups))


def place(
    chain: Chain, found: Layouts, results: Layouts, sizes: _split.Sizes, twins: Twins | None = None
) -> Placement:
    """`found` are the layouts of `chain.values`, and `results` those of `chain.shown`.

    `twins` is None for a chain that shares its call, which then only scatters rows.
    """
    terms, operands = _calls.by_term(chain, found)
    known = [layout for layout in results if layout is not None]
    if None in results or any(layout is None for term in terms for layout in term):
        raise Miss("its arrays are split unevenly, or over a part of a mesh axis")
    placement = _place_sum(chain, terms, _shares(chain, [*operands.values()], known, sizes), sizes)
    if placement.scattered is not None and twins is not None:
        placement = _gathering(placement, known, twins)
    if chain.rows:
        return _with_program(placement, _factors(chain, terms), [*operands.values()], known)
    return _with_operands(placement, _factors(chain, terms), operands, known, twins is not None)


def place_all(
    bundle: Bundle, found: Layouts, results: Layouts, sizes: _split.Sizes, twins: Twins
) -> list[Placement]:
    """As `place`, for the chains of one call."""
    placed, no_sum = [], None
    pairs = zip(bundle.by_chain(found), bundle.by_chain(results, "shown"), strict=True)
    for (chain, own), (_, given) in pairs:
        try:
            placed.append(place(chain, own, given, sizes, None if bundle.chains[1:] else twins))
        except _split.NoSum as miss:
            no_sum = miss
    if no_sum and not placed:
        raise no_sum
    if no_sum or len({(own.axes, own.scattered is None) for own in placed}) > 1:
        raise Miss("the matmuls of its input are not all summed over the same axes")
    return placed


def by_types(
    bundle: Bundle, whole: Container[object] = (), twins: Twins | None = None
) -> list[Placement]:
    """The placements over explicit axes. `whole` are the values that also have whole columns."""
    found = [layout for chain in bundle.chains for layout in _typed_values(chain, whole)]
    results = [*map(_split.typed, bundle.shown)]
    return place_all(bundle, found, results, mesh(bundle.results[0]).shape, twins or {})


def one_by_types(chain: Chain) -> Placement:
    """A chain's placement over explicit axes, whatever shares its call."""
    results = [*map(_split.typed, chain.shown)]
    return place(chain, _typed_values(chain), results, mesh(chain.results[0]).shape, {})


def typed_operand(operand: Operand, frame: Shape) -> Layout:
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
        return [*found[:first], *(typed_operand(own, chain.frame) for own in chain.rows.operands)]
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
        scattered = tuple(own.scattered or 0 for own in placed)
        job = dataclasses.replace(job, scattered=scattered, gathered=placed[0].gathered)
    if len(parts) == 1:
        found = _calls.results(job, parts[0], placed[0].axes, operands[0])
    else:
        found = _calls.shared_results(job, parts, placed[0].axes, operands)
    if job.bundle.first.rows:
        for index in job.bundle.first.totals if (by_row := sum(placed[0].kept, ())) else ():
            found[index] = lax.psum(found[index], by_row)
        found = [
            *map(partial(_as_block, placed[0].sizes), found, job.bundle.results, placed[0].results)
        ]
    pairs = zip(found, job.bundle.results, strict=True)
    return [None if value is None else value.astype(dtype(var)) for value, var in pairs]
