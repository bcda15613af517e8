"""Takes a jaxpr, and every jaxpr inside it, through the passes: find, decide and emit."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._fuse import _rotation, _scans, _shard_maps
from jax_custom_ar._fuse._decide import axes_of, decide
from jax_custom_ar._fuse._early_or_not import unless_columns_are_split
from jax_custom_ar._fuse._find import Body, Found, find
from jax_custom_ar._fuse._findings import Finding, Findings
from jax_custom_ar._fuse._row_gathers import RowGathers
from jax_custom_ar._fuse._sharded_norms import with_sharded_norms
from jax_custom_ar._fuse._splice import emit
from jax_custom_ar._fuse.match._matmuls import stored
from jax_custom_ar._fuse.match._shares import Shared, shared_shapes
from jax_custom_ar._fuse.overlap import run_overlapped
from jax_custom_ar._ir._graph import Graph, Miss
from jax_custom_ar._ir._program import (
    MATMULS,
    PLACED,
    PSUMS,
    SCATTER,
    Program,
    Step,
    equations,
    from_jaxpr,
    may_sum,
    variables,
)
from jax_custom_ar._ir._respell import respelled
from jax_custom_ar._ir._run import apply

# The parameters that hold the jaxprs of each primitive that is entered as it stands.
_BODIES = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
_EDGES = {"remat2": "its checkpoint", "jit": "its jit", "cond": "its cond", "while": "its loop"}


@dataclasses.dataclass
class Rewritten:
    """A program, the findings of its chains at every depth, and those of its other sums."""

    program: Program
    chains: list[Findings] = dataclasses.field(default_factory=list)
    left: list[Finding] = dataclasses.field(default_factory=list)
    twins: dict[Var, Var] = dataclasses.field(default_factory=dict)  # that no chain of it makes

    def include(self, inner: "Rewritten") -> None:
        self.chains += inner.chains
        self.left += inner.left

    def decline(self, miss: Miss) -> None:
        for chain in self.chains:
            chain.hear(miss)

    @property
    def findings(self) -> list[Finding]:
        return [finding for chain in self.chains for finding in chain.each] + self.left

    @functools.cached_property
    def jaxpr(self) -> Any:
        """Traced once, so that JAX's caches know it when it is called again."""
        inputs = (var.aval for var in self.program.inputs)
        return jax.make_jaxpr(functools.partial(run_overlapped, self.program))(*inputs)


def _inside(steps: Iterable[Step], reason: str) -> list[Finding]:
    """The `psum`s in `steps`, which are all left to XLA for one reason."""
    psums = (e for step in steps for e in equations(step.eqn) if e.primitive.name in PSUMS)
    return [Finding.of(Step(e, (), (*e.outvars,)), reason) for e in psums]


def _remat(step: Step, body: Rewritten, *args: Any) -> Any:
    """A checkpoint's jaxpr holds no constants, so those of spliced `jit`s become its arguments."""
    program = body.program
    opened = program.replace(inputs=(*program.constants, *program.inputs), constants={})
    prevent_cse = step.params["prevent_cse"]
    if not isinstance(prevent_cse, bool):
        prevent_cse = (False,) * len(program.constants) + prevent_cse
    jaxpr = Rewritten(opened).jaxpr.jaxpr
    return apply(step, (*program.constants.values(), *args), jaxpr=jaxpr, prevent_cse=prevent_cse)


def _with_bodies(step: Step, bodies: dict[str, list[Rewritten]], *args: Any) -> Any:
    params: dict[str, Any] = {}
    for name, rewritten in bodies.items():
        jaxprs = [body.jaxpr for body in rewritten]
        params[name] = tuple(jaxprs) if name == "branches" else jaxprs[0]
    return apply(step, args, **params)


class Rewriter:
    def __init__(self, strategy: str, salt: str = "") -> None:
        self._strategy, self._salt = strategy, salt
        self._seen: weakref.WeakKeyDictionary[Any, Rewritten] = weakref.WeakKeyDictionary()
        self._shared: Shared = {}

    def rewrite(self, jaxpr: Any, edge: str | None = None) -> Rewritten:
        """`edge` names what `jaxpr` is the body of; None is the function that was fused."""
        if edge is None:
            self._shared = shared_shapes(jaxpr.jaxpr)
        program = from_jaxpr(jaxpr, outermost=edge is None)
        try:
            return self._fuse(self._enter_all(respelled(program)), edge=edge or "the function")
        except jax.errors.InconclusiveDimensionOperation:
            return Rewritten(program, left=_inside(program.steps, "a shape is symbolic"))

    def _inner(self, jaxpr: Any, name: str) -> Rewritten:
        if jaxpr not in self._seen:
            self._seen[jaxpr] = self.rewrite(jaxpr, _EDGES[name])
        return self._seen[jaxpr]

    def _enter_all(self, program: Program) -> Rewritten:
        """Rewrites every body but those of `shard_map`s, whose edges a chain may yet cross."""
        found = Rewritten(program)
        for step in program.steps:
            if (
                step.call
                or step.name in (*PSUMS, SCATTER, *MATMULS, "shard_map")
                or not may_sum(step.eqn)
            ):
                continue
            if step.placed:
                found.left += _inside([step], PLACED)
            elif step.name == "scan":
                self._scan(step, found)
            elif step.name in _BODIES:
                self._enter(step, found)
            else:
                reason = f"it is inside {step.name}, whose rules a rewrite would not keep"
                found.left += _inside([step], reason)
        return found

    def _enter(self, step: Step, outer: Rewritten) -> None:
        bodies = {}
        for name in _BODIES[step.name]:
            jaxprs = step.params[name] if name == "branches" else [step.params[name]]
            bodies[name] = [self._inner(jaxpr, step.name) for jaxpr in jaxprs]
        call = functools.partial(_with_bodies, step, bodies)
        if step.name == "remat2":
            call = functools.partial(_remat, step, bodies["jaxpr"][0])
        every = [body for group in bodies.values() for body in group]
        for body in every:
            outer.include(body)
        if any(body.chains for body in every):
            outer.program = _swapped(outer.program, {step: [step.replace(call=call)]})

    def _scan(self, step: Step, outer: Rewritten) -> None:
        inner = self._enter_all(respelled(from_jaxpr(step.params["jaxpr"])))
        scan = _scans.Scan.of(step, inner.program).without_unused(outer.program.used())
        scan = self._rotated(scan, Graph(outer.program))
        used = _swapped(outer.program, scan.replacing | {step: [step, *scan.after]}).used()
        scan = scan.without_unused(used)
        found = self._find(scan.body)
        scan, twins = _scans.with_twins(scan, found.graph, found.chains)
        leaving = {var: twin for var, twin in scan.outside_of(twins).items() if var in used}
        carried = [(c.input, c.output) for c in scan.carries if isinstance(c.output, Var)]
        scan = _scans.with_early_rows_as_read(scan, self._shared)
        inner.program, inner.twins = scan.body, inner.twins | twins
        outer.include(self._fuse(inner, edge="its scan", carries=carried, early=scan.early))
        if inner.chains:
            scan = scan.replace(steps=inner.program.steps).without_unused(
                {*used, *leaving.values()}
            )
            outer.program = _swapped(outer.program, scan.replacing | {step: scan.outside()})
            outer.twins |= leaving

    def _rotated(self, scan: _scans.Scan, outer: Graph) -> _scans.Scan:
        """The scan with a norm an iteration early, if a sum then joins it."""
        for head in _rotation.heads(scan):
            moved = _rotation.rotated(scan, head, outer)
            made = variables(c.output for c in moved.carries if c.input in moved.early)
            calls = decide(self._find(moved.body), self._strategy, self._salt).calls
            chains = (chain for bundle in calls for chain in bundle.chains if chain.reduces)
            if joined := next((c for c in chains if not {*made}.isdisjoint(c.results)), None):
                # A head that ends as the model's final norm costs nothing more.
                doubtful = joined.rows and joined.undecided and not moved.after
                return unless_columns_are_split(moved, head) if doubtful else moved
        return scan

    def _find(self, program: Program, **known: Any) -> Found:
        return find(program, Body(**known), functools.partial(axes_of, strategy=self._strategy))

    def _fuse(self, own: Rewritten, **known: Any) -> Rewritten:
        """The passes, on one program. `known` are the fields of its `Body`."""
        own.program, sharded = with_sharded_norms(own.program, self._strategy)
        own.chains += sharded
        found = self._find(own.program, twins=own.twins, **known)
        decided = decide(found, self._strategy, self._salt)
        inlined = found.body.edge in ("the function", _EDGES["jit"])
        gathers = RowGathers(found.graph, inlined, self._shared, self._strategy, self._salt)
        program = emit(found, decided.calls, self._strategy, own.twins, gathers)
        own.chains += *decided.calls.values(), *gathers.findings.values()
        own.left += decided.left
        graph, maps = Graph(program), [s for s in program.steps if s.name == "shard_map"]
        own.program = _swapped(program, {s: [self._shard_map(graph, s, own)] for s in maps})
        return own

    def _shard_map(self, graph: Graph, step: Step, outer: Rewritten) -> Step:
        if step.body is None and not may_sum(step.eqn):
            return step
        if step.placed:
            outer.left += _inside([step], PLACED)
            return step
        inner = _shard_maps.body_of(step)
        pairs = zip(inner.inputs, step.inputs, strict=True)
        inner = inner.replace(made=frozenset(v for v, value in pairs if not stored(graph, value)))
        body = self._fuse(self._enter_all(inner), edge="its shard_map")
        outer.include(body)
        if step.body is None and not body.chains:
            return step
        return step.replace(call=functools.partial(_shard_maps.call, step, body.program))


def _swapped(program: Program, swaps: dict[Step, list[Step]]) -> Program:
    steps = (new for step in program.steps for new in swaps.get(step, [step]))
    return program.replace(steps=tuple(steps)).pruned()
