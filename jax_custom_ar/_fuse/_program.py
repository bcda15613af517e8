"""A jaxpr as a list of steps that can be edited, with `jit` and `remat` spliced in."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jax_custom_ar._base import _compat

Value = Var | Literal
SUMS = ("psum", "psum_invariant")


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """One use of `jax.checkpoint`. Neighbouring steps that name it are recomputed together."""

    policy: Any
    prevent_cse: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An equation on new values, or `call` in its place."""

    eqn: JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Var, ...]
    checkpoints: tuple[Checkpoint, ...] = ()
    call: Callable[..., Sequence[Any]] | None = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name if self.call is None else "a rewritten step"

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def pure(self) -> bool:
        return all(isinstance(effect, _compat.NamedAxisEffect) for effect in self.eqn.effects)

    def replace(self, **changes: Any) -> "Step":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Var, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    constants: dict[Var, Any]

    def replace(self, **changes: Any) -> "Program":
        return dataclasses.replace(self, **changes)

    def pruned(self) -> "Program":
        """Without the steps that nothing needs."""
        live, kept = set(variables(self.outputs)), []
        for step in reversed(self.steps):
            if not step.pure or not live.isdisjoint(step.outputs):
                live.update(variables(step.inputs))
                kept.append(step)
        return self.replace(steps=tuple(reversed(kept)))


def variables(values: Iterable[Value]) -> list[Var]:
    return [value for value in values if isinstance(value, Var)]


def _open(jaxpr: Any) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def sums_in(eqn: JaxprEqn) -> list[JaxprEqn]:
    """Every `psum` that `eqn` is or holds."""
    if eqn.primitive.name in SUMS:
        return [eqn]
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return [found for e in inner for found in sums_in(e)]


def _has_own_sum(jaxpr: Jaxpr) -> bool:
    """Whether a chain can start here. None crosses the edge of a `shard_map`."""
    return any(
        eqn.primitive.name in SUMS or any(map(_has_own_sum, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
        if eqn.primitive.name != "shard_map"
    )


def _only_groups(eqn: JaxprEqn) -> bool:
    """Whether `eqn` says nothing about its body that is lost when the body is spliced in."""
    params = eqn.params
    if eqn.primitive.name == "remat2":
        return not params["differentiated"] and isinstance(params["prevent_cse"], bool)
    if eqn.primitive.name != "jit" or any(params["donated_invars"]):
        return False
    placed = not all(map(_compat.is_unspecified, params["in_shardings"] + params["out_shardings"]))
    laid_out = any(layout is not None for layout in params["in_layouts"] + params["out_layouts"])
    return not (placed or laid_out or params["compiler_options_kvs"])


def from_jaxpr(jaxpr: Any, outermost: bool = False) -> Program:
    """The program of an open or closed jaxpr."""
    steps: list[Step] = []
    constants: dict[Var, Any] = {}
    # A lone `jit` stays, so that a jitted function is still compiled as a whole.
    lone_jit = [eqn.primitive.name for eqn in _open(jaxpr).eqns] == ["jit"]
    splice = _has_own_sum(_open(jaxpr)) and not (outermost and lone_jit)

    def add(closed: Any, args: Sequence[Value], scope: Any, within: tuple) -> list[Value]:
        body = _open(closed)
        names: dict[Var, Value] = dict(zip(body.invars, args, strict=True))
        for var, constant in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            names[var] = renamed = Var(var.aval)
            constants[renamed] = constant

        def read(values: Sequence[Value]) -> list[Value]:
            return [names[value] if isinstance(value, Var) else value for value in values]

        for eqn in body.eqns:
            source = eqn.source_info.replace(name_stack=scope + eqn.source_info.name_stack)
            outputs: Sequence[Value]
            if splice and _only_groups(eqn):
                inside = within
                if eqn.primitive.name == "remat2":
                    inside += (Checkpoint(eqn.params["policy"], eqn.params["prevent_cse"]),)
                outputs = add(eqn.params["jaxpr"], read(eqn.invars), source.name_stack, inside)
            else:
                outputs = made = tuple(Var(var.aval) for var in eqn.outvars)
                steps.append(
                    Step(eqn.replace(source_info=source), (*read(eqn.invars),), made, within)
                )
            names.update(zip(eqn.outvars, outputs, strict=True))
        return read(body.outvars)

    inputs = tuple(Var(var.aval) for var in _open(jaxpr).invars)
    outputs = add(jaxpr, inputs, source_info_util.new_name_stack(), ())
    return Program(inputs, tuple(steps), tuple(outputs), constants).pruned()
