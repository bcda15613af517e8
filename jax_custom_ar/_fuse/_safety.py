"""What a call would lose of a chain: a placement, a mark in a type, or a cheap derivative."""

from typing import Any

from jax.ad_checkpoint import Recompute

from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._ir._graph import Graph, Miss
from jax_custom_ar._ir._program import PLACED


def _check_marks(chain: Chain, differentiated: bool) -> None:
    if any(step.placed for step in chain.sums):
        raise Miss(PLACED)
    for value in (*chain.values, *chain.results):
        aval: Any = value.aval
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        if spec.unreduced or manual.unreduced:
            raise Miss("one of its arrays is unreduced")
        # The mark puts off the sum of that array's gradient.
        if manual.reduced or (spec.reduced and (differentiated or chain.undecided)):
            raise Miss("one of its arrays is marked as reduced")


def _check_derivative(graph: Graph, chain: Chain) -> None:
    """Raises if the backward pass would then save, recompute or exchange more than it did."""
    steps = chain.original(graph).steps
    if any(step.name == "name" for step in steps):
        raise Miss("a checkpoint's policy may save one of its named values")
    scopes = {
        step.checkpoints
        for step in steps
        if step in chain.sums or {*step.outputs} & {*chain.results}
    }
    if len(scopes) > 1:
        raise Miss("it crosses the edge of a checkpoint")
    for term in chain.terms:
        step = term.step
        for policy in filter(None, (checkpoint.policy for checkpoint in step.checkpoints)):
            if step.call is None:
                saved = policy(step.eqn.primitive, *(v.aval for v in step.inputs), **step.params)
                if saved is not False and saved is not Recompute:
                    raise Miss("a checkpoint's policy saves the sum")
        scaled = term.factors or chain.pre_norm
        # A factor of each rank's part has a gradient on each, and those take one more sum.
        learned = any(graph.constant(factor) is None for _, factor in term.factors)
        if term.mix.weights or learned or (scaled and not chain.written):
            raise Miss("its derivative needs the sum itself")


def check_nothing_is_lost(graph: Graph, chain: Chain) -> None:
    if graph.program.training:
        _check_derivative(graph, chain)
    _check_marks(chain, graph.program.training)
