"""A jaxpr as a list of steps that can be edited, with `jit` and the like spliced in."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jax_custom_ar._base import _compat
from jax_custom_ar._base._identity import spelled_out
from jax_custom_ar._call._call import Call

Value = Var | Literal
PSUMS = ("psum", "psum_invariant")
MATMULS = ("dot_general", "ragged_dot_general")
SCATTER = "reduce_scatter"
OVERLAPPED = "overlapped"
_CALLS = ("closed_call", "core_call", "eval_jaxpr", OVERLAPPED)
PLACED = "the model says where it runs, and a call runs on the main stream"
STAND_IN = "rewritten"
DERIVED = ("fused_later", "fused_later_untyped")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", STAND_IN, *DERIVED)


def _is_placed(eqn: JaxprEqn) -> bool:
    asks = not _compat.OTHER_STREAMS.isdisjoint(eqn.ctx.xla_metadata or ())
    return asks or getattr(eqn.ctx, "compute_type", None) is not None


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An equation on new values.

    Attributes:
      call: runs in the equation's place.
      reads_as: the primitive and parameters that `call` amounts to, for matching.
      body: a `shard_map`'s, where it has been edited.
    """

    eqn: JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Var, ...]
    call: Callable[..., Sequence[Any]] | None = None
    reads_as: tuple[str, dict[str, Any]] | None = None
    body: "Program | None" = None

    @property
    def name(self) -> str:
        if self.reads_as:
            return self.reads_as[0]
        if self.call is not None:
            return "a rewritten step"
        # Some of this library's primitives have the names of JAX's, and other parameters.
        return "our " * isinstance(self.eqn.params.get("call"), Call) + self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.reads_as[1] if self.reads_as else self.eqn.params

    @property
    def pure(self) -> bool:
        return all(isinstance(effect, _compat.NamedAxisEffect) for effect in self.eqn.effects)

    @property
    def placed(self) -> bool:
        """Whether the model has told XLA where, or on which stream, it is to run."""
        return _is_placed(self.eqn)

    def replace(self, **changes: Any) -> "Step":
        return dataclasses.replace(self, **changes)

    def from_line_of(self, other: "Step") -> "Step":
        """This step, under the source line and names of `other`."""
        return self.replace(eqn=self.eqn.replace(source_info=other.eqn.source_info))

    def made_up(
        self,
        name: str,
        call: Callable[..., Any],
        inputs: Sequence[Value],
        output: Var,
        **params: Any,
    ) -> "Step":
        """A pure step of one result that reads as `name`, at this one's place in the source."""
        eqn = self.eqn.replace(effects=frozenset(), params={})
        one = lambda *args: [call(*args)]  # noqa: E731
        return Step(eqn, (*inputs,), (output,), one, (name, params))


@spelled_out.register
def _step(step: Step) -> object:
    return spelled_out((step.name, step.params, step.inputs, step.outputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`spread` gives the manual axes over which an input may differ, where that is known.

    `loops` says whether it is a scan's body. `made` are the inputs that are known to be no stored
    array, as a scan's slices are.
    """

    inputs: tuple[Var, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    constants: dict[Var, Any]
    spread: dict[Var, frozenset[Any]] = dataclasses.field(default_factory=dict)
    loops: bool = False
    made: frozenset[Var] = frozenset()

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

    def in_order(self) -> "Program":
        """With each step put off until its inputs are made, and no further."""
        missing = {var for step in self.steps for var in step.outputs}
        placed: list[Step] = []
        waiting: list[Step] = []

        def is_ready(step: Step) -> bool:
            return missing.isdisjoint(variables(step.inputs))

        for step in self.steps:
            waiting.append(step)
            while ready := next(filter(is_ready, waiting), None):
                waiting.remove(ready)
                missing.difference_update(ready.outputs)
                placed.append(ready)
        assert not waiting, "two steps need each other"
        return self.replace(steps=tuple(placed))

    def used(self) -> set[Var]:
        return {*variables(self.outputs), *(v for s in self.steps for v in variables(s.inputs))}


def variables(values: Iterable[Value]) -> list[Var]:
    return [value for value in values if isinstance(value, Var)]


def renamed(steps: Iterable[Step], names: dict[Var, Value]) -> list[Step]:
    """Copies of `steps` on the values that `names` gives. Their new results are added to it."""
    copies = []
    for step in steps:
        inputs = tuple(names.get(v, v) if isinstance(v, Var) else v for v in step.inputs)
        outputs = tuple(Var(var.aval) for var in step.outputs)
        names.update(zip(step.outputs, outputs, strict=True))
        copies.append(step.replace(inputs=inputs, outputs=outputs))
    return copies


def free_axes(aval: Any) -> tuple[bool, bool]:
    """Whether explicit axes, and whether automatic ones, may split a value of this type."""
    mesh = aval.sharding.mesh
    if mesh.empty:  # `in_shardings` and the old `with mesh` leave no trace in types.
        return False, jax.device_count() > 1
    splits = [any(mesh.shape[a] > 1 for a in axes) for axes in (mesh.explicit_axes, mesh.auto_axes)]
    return splits[0], splits[1]


def _open(jaxpr: Any) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn`, and every equation inside it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from equations(inner)


def _starts_chain(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return name in (*PSUMS, SCATTER) or (name in MATMULS and any(free_axes(eqn.outvars[0].aval)))


def may_sum(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is or holds a sum over ranks, or a matmul that the partitioner may split."""
    return any(map(_starts_chain, equations(eqn)))


def _body(eqn: JaxprEqn) -> Any:
    """The body of `eqn`, if nothing that still matters is lost when that is spliced in."""
    name, params = eqn.primitive.name, eqn.params
    if _is_placed(eqn):
        return None
    if name == "remat2":
        plain = not params["differentiated"] and isinstance(params["prevent_cse"], bool)
        return params["jaxpr"] if plain else None
    if name in (*_CALLS, *_CUSTOM_RULES):
        return params.get("call_jaxpr", params.get("jaxpr"))
    if name != "jit" or any(params["donated_invars"]):
        return None
    placed = not all(map(_compat.is_unspecified, params["in_shardings"] + params["out_shardings"]))
    laid_out = any(layout is not None for layout in params["in_layouts"] + params["out_layouts"])
    takes_key = any(
        jax.dtypes.issubdtype(v.aval.dtype, jax.dtypes.prng_key)
        for v in eqn.invars
        if hasattr(v.aval, "dtype")
    )
    draws = takes_key and not may_sum(eqn)
    return (
        None if placed or laid_out or draws or params["compiler_options_kvs"] else params["jaxpr"]
    )


def from_jaxpr(jaxpr: Any, outermost: bool = False) -> Program:
    """The program of an open or closed jaxpr, without what only a derivative needs.

    Args:
      outermost: whether it is the fused function's own. Its constants then become its first inputs.
    """
    steps: list[Step] = []
    constants: dict[Var, Any] = {}
    # Outside `jit`, a jitted part must still be compiled as a whole.
    lone_jit = [eqn.primitive.name for eqn in _open(jaxpr).eqns] == ["jit"]
    keeps_jits = outermost and (lone_jit or _compat.is_eager())

    def add(closed: Any, args: Sequence[Value], caller: Any) -> list[Value]:
        body = _open(closed)
        names: dict[Var, Value] = dict(zip(body.invars, args, strict=True))
        for var, constant in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            names[var] = renamed = Var(var.aval)
            constants[renamed] = constant

        def read(values: Sequence[Value]) -> list[Value]:
            return [names[value] if isinstance(value, Var) else value for value in values]

        for eqn in body.eqns:
            source = eqn.source_info
            # What JAX's own jitted functions hold has no line of the user's.
            if caller.traceback and not source_info_util.summarize(source):
                source = source.replace(traceback=caller.traceback)
            source = source.replace(name_stack=caller.name_stack + source.name_stack)
            inner = _body(eqn)
            outputs: Sequence[Value]
            if inner is None or (keeps_jits and eqn.primitive.name == "jit" and may_sum(eqn)):
                outputs = made = tuple(Var(var.aval) for var in eqn.outvars)
                steps.append(Step(eqn.replace(source_info=source), (*read(eqn.invars),), made))
            else:
                outputs = add(inner, read(eqn.invars), source)
            names.update(zip(eqn.outvars, outputs, strict=True))
        return read(body.outvars)

    inputs = tuple(Var(var.aval) for var in _open(jaxpr).invars)
    outputs = add(jaxpr, inputs, source_info_util.new_source_info())
    if outermost:
        own = tuple(constants)[: len(jaxpr.consts)]
        inputs, constants = own + inputs, {v: c for v, c in constants.items() if v not in own}
    return Program(inputs, tuple(steps), tuple(outputs), constants).pruned()
