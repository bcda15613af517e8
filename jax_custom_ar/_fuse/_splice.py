"""Puts calls in the place of chains, and keeps whatever else still has a user."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._api._fan_out import fan_out
from jax_custom_ar._base._axes import Axes
from jax_custom_ar._fuse import _calls, _placement, _whole_arrays
from jax_custom_ar._fuse._either import Either, with_whole_columns
from jax_custom_ar._fuse._findings import Findings
from jax_custom_ar._fuse.ir._graph import Graph
from jax_custom_ar._fuse.ir._program import Program, Step, Value
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._rules._transposes import retype


def _scoped(scope: str, call: Callable[..., Any], *args: Any) -> Any:
    with jax.named_scope(scope):
        return call(*args)


@dataclasses.dataclass
class Splice:
    """One program's chains.

    Attributes:
      twins: of the program's inputs. Those of the chains' results are added.
    """

    graph: Graph
    chains: Mapping[Chain, Findings]
    strategy: str
    training: bool
    twins: dict[Var, Var]

    def program(self) -> Program:
        for chain in self.chains:
            for var in (
                chain.residuals + chain.norms if chain.has_norm and not chain.written else ()
            ):
                if chain.undecided or _split.typed(var)[-1]:
                    self.twins[var] = Var(with_whole_columns(var.aval))
        # A first pass, with every result, shows which of them anything reads.
        used = self._with_calls(lambda _: True).used()
        return self._with_calls(used.__contains__)

    def _with_calls(self, wanted: Callable[[Var], bool]) -> Program:
        """Each call goes where its residual was made, after what its operands still need."""
        graph = self.graph
        calls: dict[Step, list[Step]] = {}
        for chain in sorted(self.chains, key=lambda chain: chain.has_norm):
            calls.setdefault(chain.anchor(graph), []).append(self._call(chain, wanted))
        given = {var for chain in self.chains for var in chain.results}
        placed: dict[Step, Step] = {}
        for step in graph.program.steps:
            for call in calls.get(step, ()):
                for early in graph.needed_after(step, call.inputs):
                    if given.isdisjoint(early.outputs):
                        placed.setdefault(early, early.replace(checkpoints=step.checkpoints))
                placed[call] = call
            if given.isdisjoint(step.outputs):
                placed.setdefault(step, _whole_arrays.reading_twins(graph, step, self.twins))
        return graph.program.replace(steps=tuple(placed.values())).pruned()

    def _call(self, chain: Chain, wanted: Callable[[Var], bool]) -> Step:
        findings = self.chains[chain]
        always = chain.residuals + chain.squares * (self.training and chain.undecided)
        outputs = {
            var: (i, False) for i, var in enumerate(chain.results) if wanted(var) or var in always
        }
        outputs |= {
            self.twins[v]: (i, True)
            for i, v in enumerate(chain.results)
            if v in self.twins and wanted(self.twins[v])
        }
        places = tuple(outputs.values())
        keep_norm = any(chain.results[index] in chain.norms for index, _ in places)
        job = _calls.Job(chain, self.strategy, keep_norm, self.training)
        inputs: Sequence[Value] = chain.values
        call: Callable[..., Any]
        if chain.written:
            inputs = (chain.terms[0].step.outputs[0], *inputs[1:]) if chain.apart else inputs
            call, results = partial(_calls.in_place_of_psum, job), chain.results
        else:
            terms = len(inputs) - len(chain.operands)
            whole = (self.twins.get(v, v) if isinstance(v, Var) else v for v in inputs[terms:])
            inputs, results = (*inputs[:terms], *whole), tuple(outputs)
            if chain.undecided:
                original = chain.original(self.graph)
                original = original.replace(
                    steps=tuple(s.replace(checkpoints=()) for s in original.steps)
                )
                either = Either(job, places, findings.label, findings.hear)
                call = partial(_whole_arrays.on_automatic_axes, either, original)
                inputs = (*inputs, *original.inputs)
            else:
                call = partial(
                    _whole_arrays.on_explicit_axes,
                    job,
                    _placement.by_types(chain, self.training),
                    places,
                )
        like = chain.anchor(self.graph).from_line_of(chain.terms[-1].step)
        return Step(
            like.eqn, (*inputs,), results, like.checkpoints, partial(_scoped, findings.scope, call)
        )


def _fan_out_as(pvary: Step, axes: Axes, strategy: str, x: jax.Array) -> list[jax.Array]:
    return [retype(fan_out(x, axes, strategy=strategy), pvary.outputs[0].aval)]


def with_our_backward_sums(
    program: Program, norms: set[Var], groups: Collection[Axes], strategy: str
) -> Program:
    """A norm's gradient is summed where its type starts to vary. Does that once, with our sum.

    `groups` are the axes that the program's own sums are over.
    """
    graph = Graph(program)
    first: dict[tuple[Var, object], Var] = {}
    steps = []
    for step in program.steps:
        y = graph.origin(step.inputs[0]) if step.name == "pvary" else None
        over = (axes for axes in groups if {*axes} <= {*step.params["axes"]})
        if isinstance(y, Var) and y in norms and (axes := next(over, None)):
            shared = first.setdefault((y, step.outputs[0].aval), step.outputs[0])
            if shared is step.outputs[0]:
                step = step.replace(call=partial(_fan_out_as, step, axes, strategy))
            else:
                step = step.replace(inputs=(shared,), call=lambda value: [value])
        steps.append(step)
    return program.replace(steps=tuple(steps))
