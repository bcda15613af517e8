"""Puts calls in the place of chains, and keeps whatever else still has a user."""

from collections.abc import Sequence
from functools import partial

from jax.extend.core import Var

from jax_custom_ar._fuse import _calls
from jax_custom_ar._fuse._chains import Chain
from jax_custom_ar._fuse._graph import Graph
from jax_custom_ar._fuse._program import Program, Step, variables


def _call_step(chain: Chain, strategy: str, summed: bool = False, keep_norm: bool = True) -> Step:
    x = chain.psum.outputs[0] if summed else chain.psum.inputs[0]
    return chain.psum.replace(
        inputs=(x, *chain.operands.values()),
        outputs=chain.results,
        call=partial(_calls.whole_chain, chain, strategy, summed, keep_norm),
    )


def _schedule(graph: Graph, calls: dict[Step, Step]) -> list[Step]:
    """Each call goes just before its `psum`, and takes along what its operands still need."""
    given = {var for call in calls.values() for var in call.outputs}
    placed: dict[Step, Step] = {}
    for step in graph.program.steps:
        if call := calls.get(step):
            for early in graph.needed_after(step, call.inputs):
                if given.isdisjoint(early.outputs):
                    placed.setdefault(early, early.replace(checkpoints=step.checkpoints))
            placed[call] = call
        if given.isdisjoint(step.outputs):
            placed.setdefault(step, step)
    return list(placed.values())


def _with_our_backward_sums(program: Program, chains: Sequence[Chain], strategy: str) -> Program:
    """A norm's gradient is summed where its type starts to vary. Does that once, with our sum."""
    graph = Graph(program)
    sums = {y: chain.psum for chain in chains for y in chain.norms}
    first: dict[tuple[Var, object], Var] = {}
    steps = []
    for step in program.steps:
        y = graph.origin(step.inputs[0]) if step.name == "pvary" else None
        if isinstance(y, Var) and y in sums and {*sums[y].params["axes"]} <= {*step.params["axes"]}:
            shared = first.setdefault((y, step.outputs[0].aval), step.outputs[0])
            if shared is step.outputs[0]:
                step = step.replace(call=partial(_calls.fan_out_as, step, sums[y], strategy))
            else:
                step = step.replace(inputs=(shared,), call=lambda value: [value])
        steps.append(step)
    return program.replace(steps=tuple(steps))


def splice(graph: Graph, chains: Sequence[Chain], strategy: str) -> tuple[Program, set[Step]]:
    """The program with its chains fused, and the sums that other users kept apart from theirs."""
    calls = {chain.psum: _call_step(chain, strategy) for chain in chains}
    program = graph.program.replace(steps=tuple(_schedule(graph, calls))).pruned()
    used = {*variables(program.outputs), *(v for s in program.steps for v in variables(s.inputs))}
    apart = set(calls).intersection(program.steps)

    final: dict[Step, list[Step]] = {psum: [] for psum in apart}
    for chain in chains:
        psum, keep_norm = chain.psum, not used.isdisjoint(chain.norms)
        alone = [psum.replace(call=partial(_calls.sum_alone, psum, strategy))] * (psum in apart)
        final[calls[psum]] = [*alone, _call_step(chain, strategy, psum in apart, keep_norm)]
    program = program.replace(
        steps=tuple(s for old in program.steps for s in final.get(old, [old]))
    )
    return _with_our_backward_sums(program, chains, strategy), apart
