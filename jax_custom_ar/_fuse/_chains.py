"""Joins sums, norms and FP8 casts into chains that one call computes."""

import dataclasses

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse._fp8 import Fp8, find_fp8
from jax_custom_ar._fuse._graph import (
    CAST,
    Graph,
    Miss,
    dtype,
    holds,
    is_reshape,
    is_rounding,
    shape,
)
from jax_custom_ar._fuse._norms import Norm, Weight, find_norms
from jax_custom_ar._fuse._program import SUMS, Step, Value, variables
from jax_custom_ar._fuse._sums import (
    Addition,
    additions,
    check_operand,
    check_sum,
    is_sum,
    name_operands,
)


@dataclasses.dataclass(frozen=True)
class Chain:
    """A call in the place of `psum`. It gives `residuals`, `norms` and the codes of `fp8`."""

    psum: Step
    operands: dict[str, Value]
    eps: float
    weight: Weight | None
    residuals: tuple[Var, ...]
    norms: tuple[Var, ...]
    fp8: Fp8 | None = None
    notes: tuple[str, ...] = ()

    @property
    def results(self) -> tuple[Var, ...]:
        return self.residuals + self.norms + ((self.fp8.codes,) if self.fp8 else ())


def _with_fp8(graph: Graph, chain: Chain, norms: list[Var]) -> Chain:
    try:
        fp8 = find_fp8(graph, norms)
        if fp8 is None or fp8.scale is None:
            return dataclasses.replace(chain, fp8=fp8)
        check_operand(graph, chain.psum, "scale", fp8.scale)
        return dataclasses.replace(chain, fp8=fp8, operands=chain.operands | {"scale": fp8.scale})
    except Miss as miss:
        return dataclasses.replace(chain, notes=(*chain.notes, f"the FP8 cast stays: {miss}"))


def _residuals(graph: Graph, z: Var, psum: Step, operands: dict[str, Value]) -> tuple[Var, ...]:
    """The values that the call's `residual` result replaces."""
    if z in psum.outputs:
        return (z,)
    cast = graph.maker(z, CAST)
    stream = dtype(operands.get("residual", psum.inputs[0]))
    if cast and jnp.float32 in (stream, dtype(psum.inputs[0])):
        # The norm reads a rounded copy of a float32 stream, and the call returns the stream.
        wide = graph.origin(cast.inputs[0])
        return (*variables([wide]), z) if shape(wide) == shape(z) else (z,)
    return (z,)


def _firsts(graph: Graph, values: list[Var]) -> tuple[Var, ...]:
    """Those of `values` that are not just a cast of another. The casts stay as they are."""
    steps = {value: graph.maker(value) for value in values}
    return tuple(
        value
        for value, step in steps.items()
        if not (step and is_rounding(step) and step.inputs[0] in values)
    )


def _chain(graph: Graph, norm: Norm, psum: Step, operands: dict[str, Value]) -> Chain:
    """The chain to the furthest result of `norm` that a call can give."""
    check_sum(psum)
    for name, value in operands.items():
        check_operand(graph, psum, name, value)
    own = dtype(psum.inputs[0])
    flaws: list[Miss] = []
    for weight in sorted(norm.results, key=lambda weight: weight is None):
        try:
            if weight:
                check_operand(graph, psum, "weight", weight.vector)
            chain = Chain(
                psum,
                operands | ({"weight": weight.vector} if weight else {}),
                norm.eps,
                weight,
                _residuals(graph, norm.z, psum, operands),
                _firsts(graph, [y for y in norm.results[weight] if holds(own, dtype(y))]),
                notes=tuple(f"the weight stays: {flaw}" for flaw in flaws[:1]),
            )
            chain = _with_fp8(graph, chain, norm.results[weight])
            if not chain.norms and not chain.fp8:
                wide = dtype(norm.results[weight][-1])
                raise Miss(f"the norm is kept in {wide}, but the call rounds it to {own}; cast it")
            return chain
        except Miss as miss:
            flaws.append(miss)
    raise flaws[0]


def _sums(graph: Graph, z: Var) -> list[tuple[Addition, Step]]:
    """The sums in `z`, latest first, because the earlier ones can be part of its residual."""
    found = additions(graph, z, lambda value: is_sum(graph, value))
    pairs = [(addition, psum) for addition in found if (psum := graph.maker(addition.core))]
    return sorted(pairs, key=lambda pair: -graph.position[pair[1]])


def _after_a_norm(
    graph: Graph, norm: Norm, earlier: dict[Var, tuple[Norm, Weight]]
) -> Chain | None:
    """`norm(residual + norm(sum))`, as in Gemma 2, if the two norms have the same settings."""
    for outer in additions(graph, norm.z, earlier.__contains__):
        first, weight = earlier[outer.core]
        if len(outer.others) != 1 or first.eps != norm.eps or shape(first.z) != shape(norm.z):
            continue
        for inner, psum in _sums(graph, first.z):
            try:
                operands = name_operands(graph, inner, psum, first.z)
                if "residual" in operands or not holds(dtype(psum.inputs[0]), dtype(outer.core)):
                    continue
                operands |= {"pre_weight": weight.vector, "residual": graph.origin(outer.others[0])}
                chain = _chain(graph, norm, psum, operands)
            except Miss:
                continue  # The first norm gets a chain of its own, or the reason for none.
            last = chain.weight
            if last and (last.offset, last.rounded_before) == (
                weight.offset,
                weight.rounded_before,
            ):
                return chain
    return None


def _dead_end(graph: Graph, psum: Step, flaws: dict[Var, str], edge: str) -> str:
    """Why no norm was found after `psum`."""
    reached, blockers = list(psum.outputs), []
    for value in reached:
        if value in flaws:
            return flaws[value]
        for step in graph.users[value]:
            if not (is_rounding(step) or is_reshape(step) or step.name == "add"):
                blockers.append(step.eqn.primitive.name)
            elif step.outputs[0] not in reached:
                reached.append(step.outputs[0])
    if not set(reached).isdisjoint(variables(graph.program.outputs)):
        return f"the sum leaves {edge} before any RMSNorm"
    return f"the sum goes into {', '.join(dict.fromkeys(blockers))}, and not into an RMSNorm"


def find_chains(graph: Graph, edge: str) -> dict[Step, Chain | str]:
    """Each `psum`'s chain, or why it has none. `edge` names what the program is the body of."""
    flaws: dict[Var, str] = {}
    norms = list(find_norms(graph, flaws))
    weighted = {y: (n, w) for n in norms for w, results in n.results.items() if w for y in results}
    chains: dict[Step, Chain] = {}
    reasons: dict[Step, str] = {}
    given: set[Var] = set()

    def claim(chain: Chain) -> bool:
        if free := chain.psum not in chains and given.isdisjoint(chain.results):
            chains[chain.psum] = chain
            given.update(chain.results)
        return free

    for norm in norms:
        if chain := _after_a_norm(graph, norm, weighted):
            claim(chain)
    for norm in norms:
        for addition, psum in _sums(graph, norm.z):
            try:
                if not claim(
                    _chain(graph, norm, psum, name_operands(graph, addition, psum, norm.z))
                ):
                    raise Miss("it is added to another sum, whose call takes it as the residual")
            except Miss as miss:
                reasons.setdefault(psum, str(miss))
    return {
        step: chains.get(step) or reasons.get(step) or _dead_end(graph, step, flaws, edge)
        for step in graph.program.steps
        if step.name in SUMS
    }
