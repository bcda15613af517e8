"""Takes a value apart into sums over ranks, a bias and a residual."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._mixes import ENDS, Mix, find_mix
from jax_custom_ar._fuse.match._paths import Path, find_path
from jax_custom_ar._ir._graph import (
    ADDS,
    Graph,
    Miss,
    dtype,
    holds,
    is_exact,
    is_reshape,
    is_rounding,
    shape,
)
from jax_custom_ar._ir._program import MATMULS, PSUMS, SCATTER, Step, Value
from jax_custom_ar._ir._row_steps import size


@dataclasses.dataclass(frozen=True)
class Term:
    """One sum over ranks, and what multiplies it afterwards. A rank can multiply its part first.

    Attributes:
      steps: a `psum` after any others that it continues, or a step that the partitioner may split.
      mix: what is done to the sum before the factors, if anything.
      factors: "mul" or "div", and a scalar or one number for each column or each row.
      dtype: in which its parts are exchanged.
    """

    steps: tuple[Step, ...]
    inputs: tuple[Value, ...]
    dtype: Any
    mix: Mix
    factors: tuple[tuple[str, Value], ...] = ()

    @classmethod
    def of(cls, graph: Graph, step: Step) -> "Term":
        steps = [step]
        while step.name in PSUMS and graph.has_one_use(x := steps[0].inputs[0]):
            inner = graph.maker(x, *PSUMS)
            if not inner or {*inner.params["axes"]} & {a for s in steps for a in s.params["axes"]}:
                break
            steps.insert(0, inner)
        inputs = steps[0].inputs if step.name in (*PSUMS, SCATTER) else _split.inputs(graph, step)
        return cls(tuple(steps), inputs, dtype(step.outputs[0]), Mix.none(step))

    @property
    def step(self) -> Step:
        return self.steps[-1]

    @property
    def written(self) -> bool:
        """Whether the program has a `psum`, and did not leave the sum to the partitioner."""
        return self.step.name in PSUMS or self.scatters

    @property
    def scatters(self) -> bool:
        """Whether it is a `psum_scatter`."""
        return self.step.name == SCATTER

    @property
    def axes(self) -> tuple[Any, ...]:
        """Those of a `psum`. Once `vmap` has put the ranks in a dimension, this is that."""
        if self.scatters:
            return tuple(self.step.params["axis_name"])
        return tuple(axis for step in self.steps for axis in step.params["axes"])

    @property
    def ranks(self) -> Any:
        """Equal for terms that one exchange can sum."""
        if not self.written:
            return None
        if self.scatters:
            return self.axes, self.step.params["scatter_dimension"]
        sizes = [shape(self.inputs[0])[axis] for axis in self.axes if isinstance(axis, int)]
        return frozenset(self.axes), *sizes

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.mix.weights, *(value for _, value in self.factors))

    @property
    def is_adapter(self) -> bool:
        """Whether it is small, and is made as large as another term before it travels."""
        return isinstance(self.mix, Path) and self.mix.widens

    @property
    def scaled(self) -> bool:
        return bool(self.mix.weights or self.factors)


@dataclasses.dataclass(frozen=True)
class Addition:
    """`terms` plus `others`. Each of those comes with the step that adds it, outermost first."""

    terms: tuple[Term, ...]
    others: tuple[tuple[Value, Step], ...] = ()

    @property
    def dtype(self) -> Any:
        """A rank's parts of several terms may overflow float16, though their sums do not."""
        first, *rest = (term.dtype for term in self.terms)
        alike = all(other == first != jnp.float16 for other in rest)
        return first if alike else jnp.dtype(jnp.float32)


def is_sum(step: Step) -> bool:
    return step.name in (*PSUMS, SCATTER) or _split.may_be_split(step)


def _is_factor(graph: Graph, value: Value, scaled: Value, terms: Sequence[Term]) -> bool:
    if any(term.scatters for term in terms):
        return False
    sizes, whole = shape(value), shape(scaled)
    by_column = sizes[-1:] == whole[-1:] == (math.prod(sizes),)
    spread = math.prod(sizes) == 1 or by_column or sizes == (*whole[:-1], 1)
    written = (step for term in terms if term.written for step in term.steps)
    return spread and all(graph.same_on_all_ranks(value, psum) for psum in written)


def _has_room(graph: Graph, term: Term) -> bool:
    """Whether a rank's part may grow before the sum. Parts that cancel can be far above it.

    XLA scales a matmul's terms in any order too, so those need only the range of float32.
    """
    part = graph.behind(
        term.inputs[0], lambda s: is_exact(s) or is_reshape(s) or s.name == "transpose"
    )
    given = term.written and not graph.maker(part, *MATMULS)
    return term.dtype != jnp.float16 and not given


def _keeps_range(graph: Graph, term: Term, step: Step, factor: Value) -> bool:
    """Whether a part, times the factor of `step`, fits the dtype in which it is exchanged."""
    number = graph.constant(factor)
    shrinks = number is not None and (abs(number) <= 1 if step.name == "mul" else abs(number) >= 1)
    narrows = term.dtype == jnp.float16 != dtype(step.outputs[0])
    return _has_room(graph, term) or (shrinks and not narrows)


def _mixed(graph: Graph, step: Step, widening: bool) -> Term | None:
    """The term whose mix ends with `step`. Only with `widening` may that be larger than its sum."""
    path = find_path(graph, step, is_sum)
    mix: Mix | None = path if path and (widening or not path.widens) else None
    mix = mix or (find_mix(graph, step, is_sum) if step.name in ENDS else None)
    if mix is None or mix.start.name == SCATTER:
        return None
    term = Term.of(graph, mix.start)
    if term.written:
        fits = all(graph.same_on_all_ranks(w, psum) for w in mix.weights for psum in term.steps)
    else:  # A table's columns must stay columns.
        fits = term.step.name != "gather" or mix.kept[-1] == Mix.none(term.step).kept[-1]
    grows = mix.weights or len(mix.kept) < len(shape(mix.start.outputs[0]))
    return (
        dataclasses.replace(term, mix=mix)
        if fits and (_has_room(graph, term) or not grows)
        else None
    )


def _walk(
    graph: Graph,
    value: Value,
    whole: Value,
    takes: Callable[[Term], bool],
    mixes: bool,
    widening: bool,
) -> Addition | None:
    step = graph.maker(value)
    if step is None or not shape(value):
        return None
    term = _mixed(graph, step, widening) if mixes else None
    if term is None and is_sum(step):
        term = Term.of(graph, step)
    if term:
        alone = value is whole or graph.has_one_use(value)
        fits = term.written or shape(value)[-1] == shape(whole)[-1]
        fits &= not term.scatters or shape(value) == shape(whole)
        return Addition((term,)) if alone and fits and takes(term) else None
    if value is not whole and not graph.has_one_use(value):
        return None

    def inside(inner: Value) -> Addition | None:
        same = is_reshape(step) or shape(inner) == shape(value)
        return _walk(graph, inner, whole, takes, mixes, widening) if same else None

    if is_rounding(step) or is_reshape(step):
        return inside(step.inputs[0])
    if step.name in ADDS:
        sides = [(inner, inside(inner)) for inner in step.inputs]
        found = [addition for _, addition in sides if addition]
        others = [(inner, step) for inner, addition in sides if not addition]
        if not found or (others and shape(value) != shape(whole)):
            return None
        terms = tuple(term for addition in found for term in addition.terms)
        return Addition(terms, (*others, *(other for a in found for other in a.others)))
    if step.name in ("mul", "div") and shape(value)[-1] == shape(whole)[-1]:
        for inner, factor in [step.inputs] + [step.inputs[::-1]] * (step.name == "mul"):
            sums = inside(inner) if inner is not factor else None
            if not sums or sums.others or not _is_factor(graph, factor, value, sums.terms):
                continue
            if all(_keeps_range(graph, term, step, factor) for term in sums.terms):
                return Addition(tuple(_scaled(term, step, factor) for term in sums.terms))
    return None


def _scaled(term: Term, step: Step, factor: Value) -> Term:
    factors = (*term.factors, (step.name, factor))
    return dataclasses.replace(term, factors=factors)


def addition(graph: Graph, value: Value, mixes: bool = True) -> Addition | None:
    """`value` as sums that nothing else uses, plus the rest.

    Of sums over different ranks the latest are taken, and the earlier are part of the rest.

    Args:
      mixes: allows a sum that linear steps have changed; see `Mix` and `Path`.
    """

    def read(widening: bool) -> Addition | None:
        found = _walk(graph, value, value, lambda _: True, mixes, widening)
        if found is None:
            return None
        latest = max(found.terms, key=lambda term: (term.written, graph.position[term.step]))
        return _walk(graph, value, value, lambda t: t.ranks == latest.ranks, mixes, widening)

    # A sum may grow before it travels only if another of that size travels anyway.
    found = read(widening=True)
    grown = found and all(term.is_adapter for term in found.terms)
    return read(widening=False) if grown else found


def check_sum(term: Term) -> None:
    """Raises unless `all_reduce` computes this sum."""
    x = term.inputs[0]
    if term.dtype not in FLOATS:
        raise Miss(f"it sums {term.dtype}; the kernels sum bfloat16, float16 and float32")
    sizes = shape(term.step.outputs[0])
    if not all(isinstance(size, int) for size in sizes):
        raise Miss(f"the shape {sizes} is symbolic")
    if math.prod(sizes) == 0:
        raise Miss("it is empty")
    if not term.written:
        return
    if any(step.params.get("axis_index_groups") is not None for step in term.steps):
        raise Miss("it has axis_index_groups; use a mesh axis for the groups")
    if term.scatters:
        params, manual = term.step.params, x.aval.sharding.mesh.manual_axes  # type: ignore[attr-defined]
        by_rows = params["tiled"] and params["scatter_dimension"] < len(sizes) - 1
        if not by_rows or not {*term.axes} <= {*manual}:
            raise Miss("a call scatters rows over mesh axes, with tiled=True")
    stacked = any(isinstance(axis, int) for axis in term.axes)
    if not term.axes or (stacked and len(term.axes) > 1):
        raise Miss(f"it is over {term.axes}; a vmap axis can be summed only on its own")
    mesh = x.aval.sharding.mesh  # type: ignore[attr-defined]
    if stacked and mesh.size > 1 and not mesh.manual_axes:
        raise Miss("its vmap ranks are spread over a mesh; use shard_map")


def name_operands(graph: Graph, found: Addition, z: Value) -> dict[str, Value]:
    """Says which of the other values is the residual and which the bias."""
    named: dict[str, Value] = {}

    def is_whole(value: Value) -> bool:
        return shape(graph.behind(value, _spreads)) == shape(z)

    # With one row a bias looks like a residual, so the outermost of equals is the residual.
    for other, add in sorted(found.others, key=lambda pair: not is_whole(pair[0])):
        vector = graph.vector(other, shape(z)[-1])
        fits_bias = vector is not None and holds(found.dtype, dtype(add.outputs[0]))
        if (
            vector is not None
            and fits_bias
            and "bias" not in named
            and (named or not is_whole(other))
        ):
            named["bias"] = vector
        elif "residual" not in named:
            named["residual"] = graph.origin(other)
        elif vector is not None and "bias" not in named:
            raise Miss("the bias is added in a wider dtype than the sum, which the call rounds to")
        else:
            raise Miss("two arrays are added to the sum; add them to each other first")
    return named


def _spreads(step: Step) -> bool:
    return is_rounding(step) or step.name == "broadcast_in_dim"


def _parts(found: Addition) -> int:
    """How many elements would travel if each term were exchanged as it is made."""
    return sum(size(term.step.outputs[0]) for term in found.terms)


def total(graph: Graph, step: Step, is_free: Callable[[Step], bool]) -> tuple[Var, Addition]:
    """The value that takes the sum `step` together with the most others, or makes it smallest."""
    value = step.outputs[0]
    best = value, Addition((Term.of(graph, step),))
    linear = (*ADDS, "mul", "div", "select_n", "gather", "scatter-add", *ENDS, *MATMULS)
    while True:
        found = addition(graph, value)
        if found and (found.terms[1:] or shape(value)[-1:] == shape(step.outputs[0])[-1:]):
            own = any(step in (*term.steps, *term.mix.steps) for term in found.terms)
            if own and _parts(found) - size(value) > _parts(best[1]) - size(best[0]):
                best = value, found
        if not graph.has_one_use(value):
            return best
        (user,) = graph.users[value]
        if not (user.name in linear or is_rounding(user) or is_reshape(user)) or not is_free(user):
            return best
        value = user.outputs[0]
