"""Takes a value apart into a `psum`, a bias and a residual."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator

from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._fuse._graph import (
    Graph,
    Miss,
    dtype,
    holds,
    is_reshape,
    is_rounding,
    shape,
)
from jax_custom_ar._fuse._program import SUMS, Step, Value
from jax_custom_ar._rules._transposes import varying


@dataclasses.dataclass(frozen=True)
class Addition:
    """`core` and up to two other values, added by `steps`, which are in program order."""

    core: Var
    others: tuple[Value, ...] = ()
    steps: tuple[Step, ...] = ()


def additions(graph: Graph, value: Value, is_core: Callable[[Var], bool]) -> Iterator[Addition]:
    """Each way to see `value` as a core, reshaped or rounded but not broadcast, plus the rest."""

    def walk(
        value: Value, others: tuple[Value, ...], steps: tuple[Step, ...]
    ) -> Iterator[Addition]:
        step = graph.maker(value)
        if isinstance(value, Var) and is_core(value):
            yield Addition(value, others, steps)
        elif step is None:
            return
        elif is_rounding(step) or is_reshape(step):
            yield from walk(step.inputs[0], others, (step, *steps))
        elif step.name == "add" and len(others) < 2 and shape(value) == whole:
            for inner, other in (step.inputs, step.inputs[::-1]):
                if shape(inner) == whole:
                    yield from walk(inner, (*others, other), (step, *steps))

    whole = shape(value)
    return walk(value, (), ())


def is_sum(graph: Graph, value: Value) -> bool:
    return graph.maker(value, *SUMS) is not None


def stacked_dimension(psum: Step) -> int | None:
    """The dimension of the ranks, if `vmap` has already put it in the place of its axis name."""
    axis = psum.params["axes"][0]
    return axis if isinstance(axis, int) else None


def check_sum(psum: Step) -> None:
    """Raises unless `all_reduce` computes this `psum`."""
    axes, x = psum.params["axes"], psum.inputs[0]
    if dtype(x) not in FLOATS:
        raise Miss(f"it sums {dtype(x)}; the kernels sum bfloat16, float16 and float32")
    if psum.params.get("axis_index_groups") is not None:
        raise Miss("it has axis_index_groups; use a mesh axis for the groups")
    if not axes or (len(axes) > 1 and any(isinstance(axis, int) for axis in axes)):
        raise Miss(f"it is over {axes}; a vmap axis can be summed only on its own")
    mesh = x.aval.sharding.mesh  # type: ignore[attr-defined]
    if stacked_dimension(psum) is not None and mesh.size > 1 and not mesh.manual_axes:
        raise Miss("its vmap ranks are spread over a mesh; use shard_map")
    if math.prod(shape(x)) == 0:
        raise Miss("it is empty")


def check_operand(graph: Graph, psum: Step, name: str, value: Value) -> None:
    """Raises unless `value` can be an operand of a call in the place of `psum`."""
    axes: frozenset[Hashable] = varying(value.aval).intersection(psum.params["axes"])
    if axes:
        raise Miss(f"the {name} varies over {min(map(repr, axes))}, so the ranks' results differ")
    if not graph.ready_before(psum, value):
        raise Miss(f"the {name} depends on this sum, a later one or a side effect")


def name_operands(graph: Graph, addition: Addition, psum: Step, z: Value) -> dict[str, Value]:
    """Says which of the other values is the residual and which the bias."""
    named: dict[str, Value] = {}
    adds = [step for step in reversed(addition.steps) if step.name == "add"]
    # With one row a bias looks like a residual, so the outermost of equals is the residual.
    by_size = sorted(
        zip(addition.others, adds, strict=True),
        key=lambda pair: shape(graph.behind(pair[0], _spreads)) != shape(z),
    )
    for other, add in by_size:
        vector = graph.vector(other, shape(z)[-1])
        whole = shape(graph.behind(other, _spreads)) == shape(z)
        fits_bias = vector is not None and holds(dtype(psum.inputs[0]), dtype(add.outputs[0]))
        if vector is not None and fits_bias and "bias" not in named and (named or not whole):
            named["bias"] = vector
        elif "residual" not in named:
            named["residual"] = graph.origin(other)
        elif vector is not None:
            raise Miss("the bias is added in a wider dtype than the sum, which the call rounds to")
        else:
            raise Miss("two arrays are added to the sum; add them to each other first")
    return named


def _spreads(step: Step) -> bool:
    return is_rounding(step) or step.name == "broadcast_in_dim"
