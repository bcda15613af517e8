"""Puts `sharded_rms_norm` in the place of norms whose sums of squares a `psum` adds up."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jax_custom_ar._api._sharded_rms_norm import sharded_rms_norm
from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._leaves import MAX_LEAVES
from jax_custom_ar._fuse._findings import Findings
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._chains import Why
from jax_custom_ar._fuse.match._norms import Norm, Weight, find_norms
from jax_custom_ar._fuse.match._sums import Term
from jax_custom_ar._ir._graph import Graph, dtype, shape
from jax_custom_ar._ir._program import Program, Step, Value
from jax_custom_ar._rules._transposes import retype, varying


@dataclasses.dataclass(frozen=True)
class _Leaf:
    norm: Norm
    psum: Step
    weight: Weight | None
    result: Var

    @property
    def values(self) -> list[Value]:
        return [self.norm.z, *([self.weight.vector] if self.weight else [])]

    @property
    def settings(self) -> tuple[Any, ...]:
        """Equal for leaves that can share a call."""
        weight = self.weight and (self.weight.offset, self.weight.rounded_before)
        z = self.norm.z
        return self.psum.params["axes"], self.norm.eps, weight, dtype(z), shape(z)[:-1]


def _leaf(graph: Graph, norm: Norm) -> _Leaf | None:
    """The norm, if a call can give it and nothing else then needs its `psum`."""
    psum, weight = norm.psum, norm.weights[0]
    assert psum is not None
    own = psum.name == "psum" or varying(norm.z.aval) >= {*psum.params["axes"]}
    result = next((y for y in norm.results[weight] if dtype(y) == dtype(norm.z)), None)
    if not (own and result and isinstance(norm.eps, float) and dtype(result) in FLOATS):
        return None
    leaf, maker = _Leaf(norm, psum, weight, result), graph.maker(result)
    others = [v for step in graph.program.steps if not step.pure for v in step.inputs]
    needed = graph.upstream([*graph.program.outputs, *others, *leaf.values], lambda v: v is result)
    return leaf if maker and psum not in needed else None


def _call(leaves: list[_Leaf], scope: str, *values: Any) -> list[jax.Array]:
    first, rest = leaves[0], map(jnp.asarray, values)
    x, weights = [], list[jax.Array | None]()
    for leaf in leaves:
        x.append(next(rest))
        gain = next(rest).ravel() if leaf.weight else None
        weights.append(gain if gain is None or gain.dtype == x[0].dtype else gain.astype("float32"))
    axes, eps, weight, *_ = first.settings
    options = dict(zip(("weight_offset", "round_before_weight"), weight or (), strict=False))
    with jax.named_scope(scope):
        norms = sharded_rms_norm(x, axes, weight=weights, eps=eps, **options)
    return [retype(y, leaf.result.aval) for y, leaf in zip(norms, leaves, strict=True)]


def _first_call(program: Program) -> tuple[Program, Findings] | None:
    graph = Graph(program)
    found = [leaf for norm in find_norms(graph, {}, sharded=True) if (leaf := _leaf(graph, norm))]
    if not found or not (anchor := graph.maker(found[0].result)):
        return None
    leaves = found[:1]
    for leaf in found[1:]:
        late = graph.position[graph.maker(leaf.result) or anchor] > graph.position[anchor]
        ready = all(graph.ready_before(anchor, value) for value in leaf.values)
        if late and ready and leaf.settings == leaves[0].settings and len(leaves) < MAX_LEAVES:
            leaves.append(leaf)
    sums = (Term.of(graph, leaf.psum) for leaf in leaves)
    chains = (Chain((term,), term.dtype, {}, term.step.outputs, options={}) for term in sums)
    findings = Findings.of(Bundle(tuple(chains)), "", lambda *_: Why(""))
    inputs = tuple(value for leaf in leaves for value in leaf.values)
    results = tuple(leaf.result for leaf in leaves)
    call = Step(leaves[0].psum.eqn, inputs, results, partial(_call, leaves, findings.scope))
    at = graph.position[anchor]
    rest = (step for step in program.steps[at:] if {*results}.isdisjoint(step.outputs))
    steps = dict.fromkeys((*program.steps[:at], *graph.needed_after(anchor, inputs), call, *rest))
    return program.replace(steps=tuple(steps)).pruned(), findings


def with_sharded_norms(program: Program, strategy: str) -> tuple[Program, list[Findings]]:
    """Norms that do not wait for one another, such as a query's and a key's, share a call."""
    findings: list[Findings] = []
    while strategy != "xla" and (found := _first_call(program)):
        program = found[0]
        findings.append(found[1])
    return program, findings
