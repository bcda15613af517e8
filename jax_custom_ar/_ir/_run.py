"""Runs a program under whatever JAX transformation is current."""

import collections
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from jax_custom_ar._ir._program import Program, Step, Value, variables

_Values = dict[Var, Any]


def _read(values: _Values, names: Sequence[Value]) -> list[Any]:
    return [name.val if isinstance(name, Literal) else values[name] for name in names]


def apply(step: Step, args: Sequence[Any], **params: Any) -> Sequence[Any]:
    """The step's own primitive on `args`, with some of its parameters replaced."""
    primitive = step.eqn.primitive
    results = primitive.bind(*args, **primitive.get_bind_params(step.eqn.params | params))
    return results if primitive.multiple_results else [results]


def _run_step(step: Step, values: _Values) -> Sequence[Any]:
    source, args = step.eqn.source_info, _read(values, step.inputs)
    scope = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scope), step.eqn.ctx.manager:
        return apply(step, args) if step.call is None else step.call(*args)


def run(program: Program, *args: Any) -> list[Any]:
    values = program.constants | dict(zip(program.inputs, args, strict=True))
    read = (*program.outputs, *(value for step in program.steps for value in step.inputs))
    uses_left = collections.Counter(variables(read))
    for step in program.steps:
        values.update(zip(step.outputs, _run_step(step, values), strict=True))
        uses_left.subtract(variables(step.inputs))
        for name in variables(step.inputs):
            if not uses_left[name]:
                values.pop(name, None)  # Outside `jit` these are buffers.
    return _read(values, program.outputs)
