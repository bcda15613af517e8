"""Fuses the chains of a jaxpr and of every jaxpr inside it."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._fuse import _gains, _placement, _scans, _shard_maps
from jax_custom_ar._fuse._findings import Finding, Findings
from jax_custom_ar._fuse._sharded_norms import with_sharded_norms
from jax_custom_ar._fuse._splice import Splice, with_our_backward_sums, with_our_gathers
from jax_custom_ar._fuse.match._bundles import Bundle, find_bundles
from jax_custom_ar._fuse.match._chain import Chain, check_types
from jax_custom_ar._fuse.match._chains import Why, find_chains
from jax_custom_ar._fuse.match._lone import find_lone_sums
from jax_custom_ar._fuse.match._matmuls import stored
from jax_custom_ar._fuse.match._norms import find_norms
from jax_custom_ar._fuse.match._sums import is_sum
from jax_custom_ar._ir._graph import Graph, Miss, mesh
from jax_custom_ar._ir._program import (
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
from jax_custom_ar._ir._run import apply, run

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
        return jax.make_jaxpr(functools.partial(run, self.program))(*inputs)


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
    """With `training`, programs keep their derivatives' rules, memory and recomputation."""

    def __init__(self, strategy: str, training: bool, salt: str = "") -> None:
        self._strategy, self._training, self._salt = strategy, training, salt
        self._seen: weakref.WeakKeyDictionary[Any, Rewritten] = weakref.WeakKeyDictionary()

    def rewrite(self, jaxpr: Any, edge: str | None = None) -> Rewritten:
        """`edge` names what `jaxpr` is the body of; None is the function that was fused."""
        program = from_jaxpr(jaxpr, self._training, outermost=edge is None)
        try:
            return self._fuse(self._enter_all(respelled(program)), edge or "the function")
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
                or step.name in (*PSUMS, SCATTER, "dot_general", "shard_map")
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
        inner = self._enter_all(respelled(from_jaxpr(step.params["jaxpr"], self._training)))
        scan = self._rotated(_scans.Scan.of(step, inner.program), Graph(outer.program))
        used = _swapped(outer.program, scan.replacing | {step: [step, *scan.after]}).used()
        scan = scan.without_unused(used)
        graph, chains, _ = self._chains(scan.body, "")
        scan, twins = _scans.with_twins(scan, graph, chains)
        leaving = {var: twin for var, twin in scan.outside_of(twins).items() if var in used}
        inner.program, inner.twins = scan.body, inner.twins | twins
        carried = [(c.input, c.output) for c in scan.carries if isinstance(c.output, Var)]
        outer.include(self._fuse(inner, "its scan", carried, scan.early))
        if inner.chains:
            scan = scan.replace(steps=inner.program.steps).without_unused(
                {*used, *leaving.values()}
            )
            outer.program = _swapped(outer.program, scan.replacing | {step: scan.outside()})
            outer.twins |= leaving

    def _rotated(self, scan: _scans.Scan, outer: Graph) -> _scans.Scan:
        """The scan with a norm an iteration early, if a sum then joins it."""
        # The backward pass would have to save a carried norm beside the layer's input.
        recomputed = self._training and any(s.checkpoints or s.name == "name" for s in scan.steps)
        length = scan.step.params["length"]
        if recomputed or not isinstance(length, int) or not length:
            return scan
        for head in _scans.heads(scan, self._training):
            # A derivative would carry a NaN back from a norm that the model never takes.
            if self._training and not _scans.ends_in_final_norm(scan, head, outer):
                continue
            moved = _scans.rotated(scan, head, outer)
            made = variables(c.output for c in moved.carries if c.input in moved.early)
            if any(not {*made}.isdisjoint(c.results) for c in self._chains(moved.body, "")[1]):
                return moved
        return scan

    def _axes(self, chain: Chain) -> object:
        """Those of the chain's sum, or None if only XLA will know. Raises if it has no call."""
        check_types(chain, self._training)
        if chain.written:
            _gains.check_written(chain, self._strategy)
            return chain.terms[0].ranks
        same = chain.results + chain.values * chain.undecided
        if len({mesh(value) for value in same if not mesh(value).empty}) > 1:
            raise Miss("its mesh axes change between automatic and explicit")
        if chain.undecided:
            _gains.check_length(_gains.fewest_bytes(chain), self._strategy)
            return None
        placement = _placement.one_by_types(chain)
        _gains.check_length(placement.nbytes, self._strategy)
        return placement.axes

    def _chains(
        self, program: Program, edge: str, carries: Collection[tuple[Var, Var]] = ()
    ) -> tuple[Graph, list[Chain], Callable[[Step], Why]]:
        """Opens just those edges of `shard_map`s that a chain then crosses."""
        every, keys = _shard_maps.opened(program, self._training, lambda _: True)
        graph = Graph(every)
        chains, why_not = find_chains(graph, self._training, self._axes, edge, carries)
        crossed = {var for c in chains for var in (*c.results, *(s.outputs[0] for s in c.sums))}
        if keys.keys() <= crossed:
            return graph, chains, why_not
        wanted = {key for var, key in keys.items() if var in crossed}
        graph = Graph(_shard_maps.opened(program, self._training, wanted.__contains__)[0])
        return graph, *find_chains(graph, self._training, self._axes, edge, carries)

    def _fuse(
        self,
        found: Rewritten,
        edge: str,
        carries: Collection[tuple[Var, Var]] = (),
        carried_norms: Collection[Var] = (),
    ) -> Rewritten:
        if not self._training:  # The derivative would sum the squares again.
            found.program, sharded = with_sharded_norms(found.program, self._strategy)
            found.chains += sharded
        graph, chains, why_not = self._chains(found.program, edge, carries)
        bundles = [*find_bundles(graph, chains, self._training, self._axes)]
        fused = {step for bundle in bundles for step in bundle.sums}
        # A matmul that reads a call's norm keeps its place, so that it can read the twin.
        normed = {*found.twins, *(y for chain in chains if chain.undecided for y in chain.norms)}
        fused |= {step for y in normed for copy in graph.copies(y) for step in graph.users[copy]}
        lone, why_left = find_lone_sums(graph, fused, self._training, self._axes)
        apart = {chain.terms[0].step: chain for chain in chains if chain.apart}
        lone += [Chain(c.terms, c.dtype, {}, step.outputs) for step, c in apart.items()]
        made_late = {made for carried, made in carries if carried in carried_norms}

        def notes(bundle: Bundle, chain: Chain, step: Step) -> Why:
            shared = [f"one call for {len(bundle.chains)} matmuls of the same input"]
            shared *= len(bundle.chains) > 1
            if not chain.has_norm:
                return Why(shared[0], near=False) if shared else why_not(step)
            across = ["joined across the scan's carry"] * (not made_late.isdisjoint(chain.results))
            return Why("; ".join([*chain.notes, *shared, *[_APART] * chain.apart, *across]))

        findings = {
            bundle: Findings(bundle, f"{self._salt}{index}", functools.partial(notes, bundle))
            for index, bundle in enumerate([*bundles, *(Bundle((chain,)) for chain in lone)])
        }
        taken = {step for bundle in findings for step in bundle.sums}
        possible = [bundle for bundle, own in findings.items() if self._has_call(bundle, own)]
        chosen = _gains.adding_no_exchange(graph, possible, self._strategy)
        for bundle, own in [*findings.items()]:
            if bundle in possible and bundle not in chosen:
                own.hear(Miss(_gains.MERGES))
            if bundle not in chosen:
                del findings[bundle]
            if bundle.first.has_norm or bundle.sums[-1] not in apart:
                found.chains += [own] * (bundle in chosen)
                found.left += own.each * (bundle not in chosen)
        for step in (s for s in graph.program.steps if s not in taken and is_sum(s)):
            reason, near = why_not(step)
            reasons = dict.fromkeys(filter(None, (reason, why_left.get(step))))
            found.left.append(Finding.of(step, "; ".join(reasons), near))

        program = Splice(graph, findings, self._strategy, self._training, found.twins).program()
        program = with_our_gathers(program, findings, self._strategy)
        if self._training and (written := [b.first for b in findings if b.first.written]):
            norms = [
                y for norm in find_norms(graph, {}) for ys in norm.results.values() for y in ys
            ]
            axes = dict.fromkeys(chain.terms[0].axes for chain in written)
            program = with_our_backward_sums(
                program, {*norms, *carried_norms}, axes, self._strategy
            )
        graph, maps = Graph(program), [s for s in program.steps if s.name == "shard_map"]
        swaps = {step: [self._shard_map(graph, step, found)] for step in maps}
        found.program = _swapped(program, swaps)
        return found

    def _has_call(self, bundle: Bundle, findings: Findings) -> bool:
        """Whether it may have. On explicit axes that is known now, and `findings` are told."""
        if not (bundle.first.written or bundle.first.undecided):
            try:
                placed = _placement.by_types(bundle)
                _gains.check_length(sum(own.nbytes for own in placed), self._strategy)
                findings.hear(placed)
            except Miss as miss:
                findings.hear(miss)
                return False
        return True

    def _shard_map(self, graph: Graph, step: Step, outer: Rewritten) -> Step:
        if step.body is None and not may_sum(step.eqn):
            return step
        if step.placed:
            outer.left += _inside([step], PLACED)
            return step
        inner = _shard_maps.body_of(step, self._training)
        pairs = zip(inner.inputs, step.inputs, strict=True)
        inner = inner.replace(made=frozenset(v for v, value in pairs if not stored(graph, value)))
        body = self._fuse(self._enter_all(inner), "its shard_map")
        outer.include(body)
        if step.body is None and not body.chains:
            return step
        return step.replace(call=functools.partial(_shard_maps.call, step, body.program))


_APART = "all_reduce and then rms_norm, because the sum has another user"


def _swapped(program: Program, swaps: dict[Step, list[Step]]) -> Program:
    steps = (new for step in program.steps for new in swaps.get(step, [step]))
    return program.replace(steps=tuple(steps)).pruned()
