"""Fuses the chains of a jaxpr and of every jaxpr inside it."""

import dataclasses
import functools
import weakref
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_custom_ar._fuse._chains import Chain, find_chains
from jax_custom_ar._fuse._graph import Graph, Miss
from jax_custom_ar._fuse._program import SUMS, Program, Step, from_jaxpr, sums_in
from jax_custom_ar._fuse._report import Site
from jax_custom_ar._fuse._run import apply, run
from jax_custom_ar._fuse._scans import Scan, find_tail, put_off
from jax_custom_ar._fuse._splice import splice

# The parameters that hold the jaxprs of each primitive that is entered, other than scan.
_BODIES = {
    "shard_map": ("jaxpr",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
_EDGES = {"remat2": "its checkpoint", "jit": "its jit", "cond": "its cond", "while": "its loop"}


@dataclasses.dataclass
class Rewritten:
    program: Program
    sites: list[Site]

    @property
    def changed(self) -> bool:
        return any(site.steps for site in self.sites)

    @functools.cached_property
    def jaxpr(self) -> Any:
        """Traced once, so that JAX's caches know it when it is called again."""
        inputs = (var.aval for var in self.program.inputs)
        return jax.make_jaxpr(functools.partial(run, self.program))(*inputs)


def _site(psum: JaxprEqn, chain: Chain | str, *notes: str) -> Site:
    if isinstance(chain, str):
        return Site.of(psum, reason=chain)
    middle = {"bias": "bias", "pre_weight": "norm", "residual": "residual"}
    steps = ["psum", *(step for name, step in middle.items() if name in chain.operands), "norm"]
    return Site.of(psum, (*steps, *["fp8"] * bool(chain.fp8)), "; ".join((*chain.notes, *notes)))


def _shard_map(step: Step, body: Program, *args: Any) -> Any:
    params = step.params
    return jax.shard_map(
        lambda *blocks: tuple(run(body, *blocks)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*args)


def _remat(step: Step, body: Rewritten, *args: Any) -> Any:
    """A checkpoint's jaxpr holds no constants, so those of spliced `jit`s become its arguments."""
    program = body.program
    opened = program.replace(inputs=(*program.constants, *program.inputs), constants={})
    prevent_cse = step.params["prevent_cse"]
    if not isinstance(prevent_cse, bool):
        prevent_cse = (False,) * len(program.constants) + prevent_cse
    jaxpr = Rewritten(opened, body.sites).jaxpr.jaxpr
    return apply(step, (*program.constants.values(), *args), jaxpr=jaxpr, prevent_cse=prevent_cse)


def _with_bodies(step: Step, bodies: dict[str, list[Rewritten]], *args: Any) -> Any:
    params: dict[str, Any] = {}
    for name, rewritten in bodies.items():
        jaxprs = [body.jaxpr for body in rewritten]
        params[name] = tuple(jaxprs) if name == "branches" else jaxprs[0]
    return apply(step, args, **params)


class Rewriter:
    def __init__(self, strategy: str) -> None:
        self._strategy = strategy
        self._seen: weakref.WeakKeyDictionary[Any, Rewritten] = weakref.WeakKeyDictionary()

    def rewrite(self, jaxpr: Any, edge: str | None = None) -> Rewritten:
        """`edge` names what `jaxpr` is the body of; None is the function that was fused."""
        program, sites = self._enter_all(from_jaxpr(jaxpr, outermost=edge is None))
        return self._fuse(program, sites, edge or "the function")

    def _inner(self, jaxpr: Any, name: str) -> Rewritten:
        if jaxpr not in self._seen:
            self._seen[jaxpr] = self.rewrite(jaxpr, _EDGES.get(name, f"its {name}"))
        return self._seen[jaxpr]

    def _enter_all(self, program: Program) -> tuple[Program, list[Site]]:
        steps: list[Step] = []
        sites: list[Site] = []
        for step in program.steps:
            inside = [] if step.name in SUMS else sums_in(step.eqn)
            new, found = self._enter(step, inside) if inside else ([step], [])
            steps += new if any(site.steps for site in found) else [step]
            sites += found
        return program.replace(steps=tuple(steps)), sites

    def _enter(self, step: Step, sums: list[JaxprEqn]) -> tuple[list[Step], list[Site]]:
        if step.name == "scan":
            return self._scan(step)
        if step.name not in _BODIES:
            reason = f"it is inside {step.name}, whose rules a rewrite would not keep"
            return [step], [_site(psum, reason) for psum in sums]
        bodies = {}
        for name in _BODIES[step.name]:
            jaxprs = step.params[name] if name == "branches" else [step.params[name]]
            bodies[name] = [self._inner(jaxpr, step.name) for jaxpr in jaxprs]
        call = functools.partial(_with_bodies, step, bodies)
        if step.name == "shard_map":
            call = functools.partial(_shard_map, step, bodies["jaxpr"][0].program)
        elif step.name == "remat2":
            call = functools.partial(_remat, step, bodies["jaxpr"][0])
        sites = [site for group in bodies.values() for body in group for site in body.sites]
        return [step.replace(call=call)], sites

    def _scan(self, step: Step) -> tuple[list[Step], list[Site]]:
        edge = "its scan"
        body, sites = self._enter_all(from_jaxpr(step.params["jaxpr"]))
        scan, remarks = Scan.of(step, body), {}
        outcomes = find_chains(Graph(body), edge)
        for psum in [psum for psum, outcome in outcomes.items() if isinstance(outcome, str)]:
            try:
                if (tail := find_tail(scan, psum)) is None:
                    continue
                moved, head = put_off(scan, tail, self._strategy)
                outcome = find_chains(Graph(moved.body), edge).get(head)
                if not isinstance(outcome, Chain):
                    raise Miss(f"in the scan's next iteration, {outcome or 'nothing reads it'}")
                scan, remarks[head.outputs[0]] = moved, "joined across the scan's carry"
            except Miss as miss:
                remarks[psum.outputs[0]] = str(miss)
        rewritten = self._fuse(scan.body, sites, edge, remarks)
        return scan.steps(rewritten.program), rewritten.sites

    def _fuse(
        self, program: Program, sites: list[Site], edge: str, remarks: dict[Var, str] | None = None
    ) -> Rewritten:
        graph = Graph(program)
        outcomes = find_chains(graph, edge)
        chains = [chain for chain in outcomes.values() if isinstance(chain, Chain)]
        program, apart = splice(graph, chains, self._strategy)
        for psum, outcome in outcomes.items():
            notes = [remarks[psum.outputs[0]]] if remarks and psum.outputs[0] in remarks else []
            if psum in apart:
                notes.append("all_reduce and then rms_norm, because the sum has another user")
            outcome = notes[0] if notes and isinstance(outcome, str) else outcome
            sites = [*sites, _site(psum.eqn, outcome, *notes)]
        return Rewritten(program, sites)
