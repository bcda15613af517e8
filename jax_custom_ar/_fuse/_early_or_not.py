"""Lets XLA's partitioner take back a scan's early head, where no row program will compute it.

A row program needs whole columns. On split ones the head takes collectives, and an early one runs
once more than the model's. So the body keeps its own head too, and what is not chosen is dead code.
"""

import dataclasses
from functools import partial

from jax.extend.core import Var

from jax_custom_ar._fuse._asking import Answer, Layouts, Outputs, ask, same
from jax_custom_ar._fuse._rotation import Head
from jax_custom_ar._fuse._scans import Scan
from jax_custom_ar._ir._graph import Miss, shape
from jax_custom_ar._ir._program import Value, renamed, variables
from jax_custom_ar._peers._places import Target


@dataclasses.dataclass(frozen=True)
class _EarlyOrNot:
    """The operands are the results of the body's head, the early ones, and the rows they read."""

    outputs: Outputs

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        count = len(self.outputs)
        split = any(layout is None or layout[-1] for layout in layouts[2 * count :])
        return range(count) if split else range(count, 2 * count)

    def decline(self, miss: Miss) -> None:
        """The call is declined too, and says why."""

    def identity(self, target: Target) -> object:
        return self


def unless_columns_are_split(moved: Scan, head: Head) -> Scan:
    """`moved`, which has `head` an iteration early, with the choice."""
    own: dict[Var, Value] = {}
    steps = renamed(head.steps, own)
    read = {var for step in head.steps for var in variables(step.inputs)}
    rows = [c.input for c in moved.carries if c.input in read - {*moved.early} and shape(c.input)]
    early = {var: Var(var.aval) for var in moved.early}
    inputs = (*(own[var] for var in early), *early.values(), *rows)
    question = _EarlyOrNot(same(len(early)))
    choice = steps[-1].made_up("early or not", ask, inputs, moved.early[0])
    choice = choice.replace(outputs=moved.early, call=partial(ask, question))
    carries = (dataclasses.replace(c, input=early.get(c.input, c.input)) for c in moved.carries)
    return moved.replace(
        steps=(*steps, choice, *moved.steps), carries=(*carries,), early=(*early.values(),)
    )
