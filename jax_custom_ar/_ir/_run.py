"""Runs a program under whatever JAX transformation is current."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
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


def _uses(steps: Sequence[Step]) -> collections.Counter[Var]:
    return collections.Counter(name for step in steps for name in variables(step.inputs))


def _run_steps(
    steps: Sequence[Step], inputs: Sequence[Var], outputs: Sequence[Value], depth: int, *args: Any
) -> list[Any]:
    values = dict(zip(inputs, args, strict=True))
    uses_left = _uses(steps) + collections.Counter(variables(outputs))
    for _, grouped in itertools.groupby(steps, lambda step: step.checkpoints[depth:][:1] or step):
        group = list(grouped)
        used = _uses(group)
        uses_left.subtract(used)
        if len(group[0].checkpoints) == depth:
            values.update(zip(group[0].outputs, _run_step(group[0], values), strict=True))
        else:
            checkpoint = group[0].checkpoints[depth]
            taken = [name for name in used if name in values]
            made = [name for step in group for name in step.outputs if uses_left[name]]
            inner = functools.partial(_run_steps, group, taken, made, depth + 1)
            wrap = jax.checkpoint(
                inner, policy=checkpoint.policy, prevent_cse=checkpoint.prevent_cse
            )
            values.update(zip(made, wrap(*_read(values, taken)), strict=True))
        for name in used:
            if not uses_left[name]:
                values.pop(name, None)  # Outside `jit` these are buffers.
    return _read(values, outputs)


def run(program: Program, *args: Any) -> list[Any]:
    inputs = (*program.constants, *program.inputs)
    return _run_steps(program.steps, inputs, program.outputs, 0, *program.constants.values(), *args)
