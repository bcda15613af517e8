"""Joins sums, norms and FP8 casts into chains that one call computes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._fp8 import find_fp8
from jax_custom_ar._fuse.match._norms import Norm, Weight, find_norms
from jax_custom_ar._fuse.match._sums import Addition, addition, check_sum, name_operands
from jax_custom_ar._ir._graph import (
    ADDS,
    CAST,
    Graph,
    Miss,
    dtype,
    holds,
    is_reshape,
    is_rounding,
    shape,
)
from jax_custom_ar._ir._program import Step, Value, variables
from jax_custom_ar._rules._transposes import varying


class Why(NamedTuple):
    """Why a sum has no chain, and whether a norm, or nearly one, does follow it."""

    reason: str
    near: bool = True


class _Finder:
    def __init__(self, graph: Graph, check: Callable[[Chain], object]) -> None:
        self.graph, self.check = graph, check
        self.streams: list[Var] = [*graph.program.inputs] if graph.program.loops else []
        self.flaws: dict[Var, str] = {}
        self.norms = list(find_norms(graph, self.flaws))
        plain = (norm for norm in self.norms if not norm.centred)
        self.normed = {
            y: (n, w) for n in plain for w, results in n.results.items() for y in results
        }

    def _check_operand(self, chain: Chain, name: str, value: Value) -> None:
        term = chain.terms[0]
        shared = term.written and not term.scatters
        if shared and (axes := varying(value.aval).intersection(term.axes)):
            raise Miss(
                f"the {name} varies over {min(map(repr, axes))}, so the ranks' results differ"
            )
        anchor = chain.anchor(self.graph)
        if not self.graph.ready_before(anchor, value):
            raise Miss(f"the {name} depends on this sum, a later one or a side effect")

    def _with_operand(self, chain: Chain, name: str, value: Value) -> Chain:
        self._check_operand(chain, name, value)
        return chain.replace(operands=chain.operands | {name: value})

    def _with_fp8(self, chain: Chain, norms: list[Var]) -> Chain:
        try:
            fp8 = find_fp8(self.graph, norms)
            if fp8 and fp8.scale is not None:
                chain = self._with_operand(chain, "scale", fp8.scale)
            return chain.replace(fp8=fp8)
        except Miss as miss:
            return chain.replace(notes=(*chain.notes, f"the FP8 cast is not fused: {miss}"))

    def _firsts(self, values: list[Var]) -> tuple[Var, ...]:
        """Those of `values` that are not just a cast of another. The casts stay as they are."""
        steps = {value: self.graph.maker(value) for value in values}
        return tuple(
            value
            for value, step in steps.items()
            if not (step and is_rounding(step) and step.inputs[0] in values)
        )

    def _to_norm(self, start: Chain, norm: Norm, weight: Weight | None) -> Chain:
        chain, results = start, norm.results[weight]
        options: dict[str, Any] = {}
        if weight:
            chain = self._with_operand(chain, "weight", weight.vector)
            options = {"weight_offset": weight.offset, "round_before_weight": weight.rounded_before}
        if weight and weight.bias:
            chain = self._with_operand(chain, "norm_bias", weight.bias)
        options |= {"subtract_mean": True} if norm.centred else {}
        if isinstance(norm.eps, float):
            options["eps"] = norm.eps
        else:
            chain = self._with_operand(chain, "eps", norm.eps)
        chain = self._with_fp8(chain, results)
        norms = self._firsts([y for y in results if holds(chain.dtype, dtype(y))])
        if not norms and not chain.fp8:
            norms, options["norm_dtype"] = self._firsts(results), jnp.float32
        copies = {copy for y in results for copy in self.graph.copies(y)}
        readers = {step.eqn.primitive.name for y in copies for step in self.graph.users[y]}
        carried = self.graph.program.loops and not copies.isdisjoint(self.graph.outputs)
        multiplied = carried or not readers.isdisjoint(("dot_general", "scan"))
        squares = () if chain.written or norm.centred else (norm.squares,)
        return chain.replace(norms=norms, options=options, squares=squares, multiplied=multiplied)

    def finish(
        self,
        found: Addition,
        operands: dict[str, Value],
        norm: Norm,
        stream: Var,
        pre_norm: bool = False,
    ) -> Chain:
        """The chain from `found` to the furthest result that a call gives."""
        for term in found.terms:
            check_sum(term)
        kept = dtype(operands["residual"]) if "residual" in operands else found.dtype
        # The norm may read a rounded copy of a float32 stream, and the call returns the stream.
        both = stream is not norm.z and jnp.float32 in (kept, found.dtype)
        if stream is not norm.z and not both and not self.graph.has_one_use(stream):
            raise Miss("the sum is also used before it is rounded")
        start = Chain(found.terms, found.dtype, {}, (stream,) * both + (norm.z,), pre_norm=pre_norm)
        if start.written and _split.typed(norm.z)[-1]:
            raise Miss("another mesh axis splits its columns")
        for name, value in operands.items():
            start = self._with_operand(start, name, value)
        flaws: list[Miss] = []
        for weight in norm.weights:
            try:
                notes = tuple(f"the weight is not fused: {flaw}" for flaw in flaws[:1])
                chain = self._to_norm(start.replace(notes=notes), norm, weight)
            except Miss as miss:
                flaws.append(miss)
                continue
            chain = chain.replace(has_whole_residual=operands.get("residual") in self.streams)
            self.check(chain)
            self.streams += chain.residuals
            return chain
        raise flaws[0]

    def stream(self, z: Var) -> Var:
        """The wider value that `z` is a rounded copy of, or else `z`."""
        cast = self.graph.maker(z, CAST)
        wide = variables([self.graph.origin(cast.inputs[0])]) if cast else []
        return wide[0] if wide and shape(wide[0]) == shape(z) and self.graph.maker(wide[0]) else z

    def additions(self, value: Var) -> Iterator[Addition]:
        """The ways to read `value` as sums, best first. A mix may end in a sum of its own."""
        graph, seen = self.graph, list[Step]()
        for mixes in (True, False):
            found = addition(graph, value, mixes=mixes)
            if found and (steps := [term.step for term in found.terms]) != seen:
                seen = steps
                yield found

    def sandwich(self, norm: Norm) -> Chain | None:
        """`norm(residual + norm(sum))`, as in Gemma 2, if the two norms have the same settings."""
        graph, stream = self.graph, self.stream(norm.z)
        add = graph.maker(stream, *ADDS)
        for inner, residual in (add.inputs, add.inputs[::-1]) if add else ():
            normed = graph.behind(
                inner, lambda s: is_rounding(s) and s.outputs[0] not in self.normed
            )
            if not isinstance(normed, Var) or normed not in self.normed:
                continue
            first, weight = self.normed[normed]
            found = next(self.additions(first.z), None)
            if not found or first.eps != norm.eps or shape(first.z) != shape(norm.z):
                continue
            try:
                operands = name_operands(graph, found, first.z)
                if "residual" in operands or not holds(found.dtype, dtype(normed)):
                    continue
                operands |= {"pre_weight": weight.vector} if weight else {}
                operands["residual"] = graph.origin(residual)
                chain = self.finish(found, operands, norm, stream, pre_norm=True)
            except Miss:
                continue  # The first norm gets a chain of its own, or the reason for none.
            last = [(chain.options or {}).get(k) for k in ("weight_offset", "round_before_weight")]
            alike = not weight or last == [weight.offset, weight.rounded_before]
            if alike and self._is_closed(chain):
                return chain
        return None

    def _is_closed(self, chain: Chain) -> bool:
        """Whether nothing outside the chain uses what lies between its sums and its residual."""
        steps = self.graph.between(chain.values, chain.residuals[:1]).steps
        inner = {var for step in chain.sums for var in step.outputs}
        for step in steps:
            if not inner.isdisjoint(variables(step.inputs)):
                inner.update(step.outputs)
        inner -= set(chain.residuals)
        users = {user for var in inner for user in self.graph.users[var]}
        return users <= set(steps) and inner.isdisjoint(self.graph.outputs)

    def chains(self, reasons: dict[Step, str]) -> Iterator[Chain]:
        yield from filter(None, map(self.sandwich, self.norms))
        for norm in self.norms:
            stream = self.stream(norm.z)
            for found in self.additions(stream):
                try:
                    operands = name_operands(self.graph, found, norm.z)
                    yield self.finish(found, operands, norm, stream)
                    break
                except _split.NoSum:
                    continue
                except Miss as miss:
                    for step in (step for term in found.terms for step in term.steps):
                        reasons.setdefault(step, str(miss))


def find_chains(
    graph: Graph,
    check: Callable[[Chain], object],
    edge: str,
    carries: Collection[tuple[Var, Var]] = (),
) -> tuple[list[Chain], Callable[[Step], Why]]:
    """The chains that end in a norm, and a function that says why another sum has none.

    Args:
      check: raises `Miss` for a chain that no call can stand in for.
      edge: names what the program is the body of.
      carries: in a loop's body, each input that is carried, and the output that it comes from.
    """
    finder, chains = _Finder(graph, check), []
    reasons: dict[Step, str] = {}
    taken: set[object] = set()
    for chain in finder.chains(reasons):
        if taken.isdisjoint(claims := (*chain.sums, *chain.results)):
            chains.append(chain)
            taken.update(claims)

    # A call's late operands are computed before it, which another call's results cannot be.
    for chain in [*chains]:
        early = graph.needed_after(chain.anchor(graph), chain.operands.values())
        if any(var in taken for step in early for var in step.outputs):
            reasons |= dict.fromkeys(chain.sums, "its weight or scale depends on a later sum")
            chains.remove(chain)

    def why_not(step: Step) -> Why:
        if step in reasons:
            return Why(reasons[step])
        return _dead_end(finder, step, edge, taken, carries)

    return chains, why_not


def _reach(graph: Graph, values: Iterable[Var]) -> tuple[list[Var], list[str]]:
    """`values` and all that they are added into, and the primitives that read those otherwise."""
    reached, blockers = list(values), []
    for value in reached:
        for step in graph.users[value]:
            if not (is_rounding(step) or is_reshape(step) or step.name in ADDS):
                blockers.append(step.eqn.primitive.name)
            elif step.outputs[0] not in reached:
                reached.append(step.outputs[0])
    return reached, blockers


def _dead_end(
    finder: _Finder, start: Step, edge: str, taken: set[Any], carries: Collection[tuple[Var, Var]]
) -> Why:
    """Why no chain was found from the sum `start`."""
    graph, normed = finder.graph, {norm.z for norm in finder.norms}
    reached, blockers = _reach(graph, start.outputs)
    for value in reached:
        if value in finder.flaws:
            return Why(finder.flaws[value])
        if value in taken:
            return Why("it is added to another sum, whose call takes it as the residual")
    if not normed.isdisjoint(reached):
        return Why("on the way to its norm it has another user, or changes its shape")
    if not graph.outputs.isdisjoint(reached):
        later, _ = _reach(graph, (carried for carried, made in carries if made in reached))
        return Why(f"the sum leaves {edge} before any norm", near=not normed.isdisjoint(later))
    names = ", ".join(dict.fromkeys(blockers))
    return Why(f"the sum goes into {names}, and not into a norm", near=False)
