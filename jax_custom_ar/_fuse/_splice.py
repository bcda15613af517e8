"""The last pass: puts calls in the place of chains, and keeps whatever else still has a user."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from jax.extend.core import Var

from jax_custom_ar._call._arguments import FLOATS
from jax_custom_ar._call._call import Call
from jax_custom_ar._fuse import _calls, _placement, _whole_arrays
from jax_custom_ar._fuse._asking import Form
from jax_custom_ar._fuse._either import Either
from jax_custom_ar._fuse._find import Found
from jax_custom_ar._fuse._findings import Findings
from jax_custom_ar._fuse._gathers import with_one_gather
from jax_custom_ar._fuse._next_matmuls import Spliced, with_next_matmuls
from jax_custom_ar._fuse._row_gathers import RowGathers
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._ir._graph import Graph, dtype, is_rounding, with_whole_columns
from jax_custom_ar._ir._program import Program, Step, Value
from jax_custom_ar._rules._dispatch import dispatch


@dataclasses.dataclass
class Splice:
    """One program's calls.

    Attributes:
      twins: of the program's inputs. Those of the chains' results are added.
    """

    graph: Graph
    bundles: Mapping[Bundle, Findings]
    strategy: str
    twins: dict[Var, Var]
    gathers: RowGathers
    _weights: dict[Var, Var] = dataclasses.field(default_factory=dict)  # with whole columns
    _spliced: dict[Step, Spliced] = dataclasses.field(default_factory=dict)

    def program(self) -> Program:
        chains = [chain for bundle in self.bundles for chain in bundle.chains]
        program, self._weights = with_one_gather(self.graph.program, chains, self.twins)
        self.graph = Graph(program)
        for chain in chains:
            for var in chain.with_twins:
                shared = chain.undecided and var in chain.norms and self.gathers.may_be_shared(var)
                if not shared and (chain.undecided or _split.typed(var)[-1]):
                    self.twins[var] = Var(with_whole_columns(var.aval))
        # A first pass, with every result, shows which of them anything reads.
        used = self._with_calls(lambda _: True).used()
        self._spliced.clear()
        self.gathers.findings.clear()
        return with_next_matmuls(self._with_calls(used.__contains__), self.graph, self._spliced)

    def _with_calls(self, wanted: Callable[[Var], bool]) -> Program:
        """Each call goes where its anchor was, after what its operands still need."""
        graph = self.graph
        calls: dict[Step, list[Step]] = {}
        for bundle in self.bundles:
            calls.setdefault(bundle.anchor(graph), []).append(self._call(bundle, wanted))
        given = {var for bundle in self.bundles for var in bundle.results}
        made = {var for own in calls.values() for call in own for var in call.outputs}
        rest = (value for value, twin in self.gathers.twins.items() if twin not in made)
        gathers = {
            value: self.gathers.step_for(value, given)
            for value in rest
            if wanted(self.gathers.twins[value])
        }
        placed = {step: step for value, step in gathers.items() if not graph.maker(value)}
        for step in graph.program.steps:
            for call in calls.get(step, ()):
                for early in graph.needed_after(step, call.inputs):
                    if given.isdisjoint(early.outputs):
                        placed.setdefault(early, self.gathers.reading(early))
                placed[call] = call
            if given.isdisjoint(step.outputs):
                on_twins = _whole_arrays.reading_twins(graph, step, self.twins)
                placed.setdefault(step, self.gathers.reading(on_twins))
            placed |= {gathers[var]: gathers[var] for var in step.outputs if var in gathers}
        # A step that the call also computes may still have a user, and then reads the call.
        return graph.program.replace(steps=tuple(placed.values())).in_order().pruned()

    def _outputs(
        self, bundle: Bundle, wanted: Callable[[Var], bool]
    ) -> dict[Var, tuple[int, Form]]:
        always = {var for chain in bundle.chains for var in chain.residuals}
        results = list(enumerate(bundle.results))
        outputs: dict[Var, tuple[int, Form]]
        outputs = {var: (i, "same") for i, var in results if wanted(var) or var in always}
        twins = ((i, self.twins[var]) for i, var in results if var in self.twins)
        outputs |= {twin: (i, "whole columns") for i, twin in twins if wanted(twin)}
        own = ((i, self.gathers.twins.get(bundle.results[i])) for i in bundle.may_gather)
        return outputs | {twin: (i, "gathered") for i, twin in own if twin and wanted(twin)}

    def _inputs(self, bundle: Bundle) -> list[Value]:
        """The bundle's values, with whole columns for each operand that has such a form."""
        whole, inputs = self.twins | self._weights, []
        for chain in bundle.chains:
            inputs += [value for term in chain.terms for value in term.values]
            inputs += [
                whole.get(v, v) if isinstance(v, Var) else v for v in chain.operands.values()
            ]
        return inputs

    def _original(self, bundle: Bundle) -> Program:
        """What runs if the partitioner declines. Its matmuls read twins, as all others do."""
        original = bundle.original(self.graph)
        made = {var for step in original.steps for var in step.outputs}
        earlier = {var: twin for var, twin in self.twins.items() if var not in made}
        steps = (_whole_arrays.reading_twins(self.graph, s, earlier) for s in original.steps)
        steps = (self.gathers.reading(step, made) for step in steps)
        own = original.replace(steps=tuple(steps))
        return Graph(own).between((), bundle.shown)

    def _call(self, bundle: Bundle, wanted: Callable[[Var], bool]) -> Step:
        findings, first, outputs = self.bundles[bundle], bundle.first, self._outputs(bundle, wanted)
        places = tuple(outputs.values())
        keep_norm = any(bundle.results[index] in first.norms for index, _ in places)
        job = _calls.Job(bundle, self.strategy, keep_norm)
        inputs, results = self._inputs(bundle), tuple(outputs)
        scope, avals = findings.scope_for(self.strategy), [var.aval for var in results]
        spliced = Spliced(job, places, avals, scope)
        call: Callable[..., Any]
        if first.written:
            inputs = [*first.values]
            call, results = partial(_calls.in_place_of_psum, job), first.results
        elif first.undecided:
            wholes = {whole: var for var, whole in self._weights.items()}
            stored = {
                i: wholes[v] for i, v in enumerate(inputs) if isinstance(v, Var) and v in wholes
            }
            either = Either(job, places, findings.label, findings.hear, tuple(stored))
            original = self._original(bundle)
            call = partial(_whole_arrays.on_automatic_axes, either, original)
            call = partial(self.gathers.with_whole_columns, places, call)
            inputs += [*stored.values(), *original.inputs]
            spliced = dataclasses.replace(spliced, either=(either, original))
        else:
            twins = _placement.of_twins(places, [*map(_split.typed, results)])
            placed = _placement.by_types(bundle, self.twins, twins)
            findings.hear(placed)
            call = partial(_whole_arrays.on_explicit_axes, job, placed, places, avals)
            spliced = dataclasses.replace(spliced, placed=placed)
        like = bundle.anchor(self.graph).from_line_of(first.terms[-1].step)
        call = partial(_calls.scoped, scope, call)
        step = Step(like.eqn, (*inputs,), results, call)
        self._spliced[step] = spliced
        return step


def _gather_as(step: Step, strategy: str, scope: str, x: jax.Array) -> list[jax.Array]:
    collective = _calls.half("gather", tuple(step.params["axis_name"]), strategy)
    call, operands = Call.read(x, collective, None)
    call = call.across(
        dimension=step.params["all_gather_dimension"], invariant=step.name != "all_gather"
    )
    with jax.named_scope(scope):
        return [dispatch(call, operands)["sum"]]


def _with_our_gathers(
    program: Program, bundles: Mapping[Bundle, Findings], strategy: str
) -> Program:
    """Gives our all-gather what was made of the rows that a call has scattered."""
    graph = Graph(program)
    chains = ((b.first, f.scope) for b, f in bundles.items() if b.first.scatters)
    scopes = {y: scope for c, scope in chains for y in (c.results if c.rows else c.norms)}

    def swapped(step: Step) -> Step:
        if step.name not in ("all_gather", "all_gather_invariant"):
            return step
        y, params = graph.behind(step.inputs[0], is_rounding), step.params
        plain = params["tiled"] and not params.get("axis_index_groups") and dtype(y) in FLOATS
        if not (plain and isinstance(y, Var) and y in scopes):
            return step
        return step.replace(call=partial(_gather_as, step, strategy, scopes[y]))

    return program.replace(steps=tuple(map(swapped, program.steps)))


def emit(
    found: Found,
    calls: Mapping[Bundle, Findings],
    strategy: str,
    twins: dict[Var, Var],
    gathers: RowGathers,
) -> Program:
    """The program with these calls. `twins` gains those of their results."""
    program = Splice(found.graph, calls, strategy, twins, gathers).program()
    return _with_our_gathers(program, calls, strategy)
