"""Everything that the library takes from JAX's private modules."""

import contextlib
import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import checkify as _checkify
from jax._src import compiler as _compiler
from jax._src import config as _config
from jax._src import core as _core
from jax._src import custom_derivatives as _custom_derivatives
from jax._src import custom_partitioning_sharding_rule as _rules
from jax._src import dispatch as _dispatch
from jax._src import distributed as _distributed
from jax._src import mesh as _mesh
from jax._src import pjit as _pjit
from jax._src import sharding_impls as _shardings
from jax._src import xla_bridge as _xla_bridge
from jax._src.interpreters import ad as _ad
from jax._src.interpreters import batching as _batching
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters import partial_eval as _partial_eval
from jax._src.lib import xla_client as _xla_client
from jax._src.state import discharge as _discharge
from jax.extend.core import ClosedJaxpr

# The attributes with which a program asks XLA for another stream.
OTHER_STREAMS = frozenset(("_xla_stream_annotation", "_collectives_group"))

NamedAxisEffect = _core.NamedAxisEffect
SPMDAxisContext = _shardings.SPMDAxisContext
batch_jaxpr = _batching.batch_jaxpr2
check_vma = _config._check_vma
compile_when_eager = _dispatch.simple_impl
concrete_mesh = _mesh.get_concrete_mesh
fancy_primitive_batchers = _batching.fancy_primitive_batchers
is_eager = _core.trace_state_clean
jvp_jaxpr = _ad.jvp_jaxpr
lower_in_place = _custom_derivatives._custom_jvp_vjp_call_lowering
lowering_needs_devices = _dispatch.prim_requires_devices_during_lowering.add
match_axis = _batching.matchaxis
split_jaxpr = _partial_eval.partial_eval_jaxpr_nounits
tuple_sharding = _xla_client.HloSharding.tuple_sharding


def key_value_store() -> Any:
    """The client of `jax.distributed`'s store, or None in a job of one process."""
    return _distributed.global_state.client


def job() -> tuple[int, int, str | None]:
    """This process's index, the number of processes and the coordinator. It starts no backend."""
    state = _distributed.global_state
    return state.process_id, state.num_processes or 1, state.coordinator_address


def being_compiled() -> Iterator[tuple[Any, Any]]:
    """The module and the options of each program that a thread compiles, or takes from the cache.

    Neither lowering nor a handler is told those options, and XLA may call a handler from a thread
    of its own.
    """
    code = inspect.unwrap(_compiler.compile_or_get_cached).__code__
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is code:
                yield frame.f_locals["computation"], frame.f_locals["compile_options"]


def being_lowered() -> tuple[str, Any]:
    """The name and the jaxpr of the whole program, which JAX does not show to a lowering rule."""
    code = inspect.unwrap(_mlir.lower_jaxpr_to_module).__code__
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    found = next(frame for frame in frames if frame.f_code is code).f_locals
    return found["module_name"], found["jaxpr"].jaxpr


def with_axis(axis: Any) -> contextlib.AbstractContextManager[None]:
    """Binds the name of the axis that a batching rule is given."""
    return _core.extend_axis_env_nd([(axis.name, axis.size)])


def tracing_context() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes later tracing see the axes, the mesh and the settings of now."""
    axes, mesh = [*_core.get_axis_env().axis_sizes.items()], jax.sharding.get_abstract_mesh()
    checks, wide = check_vma.value, _config.enable_x64.value

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with (
            _core.extend_axis_env_nd(axes),
            jax.sharding.use_abstract_mesh(mesh),
            check_vma(checks),
            _config.enable_x64(wide),
        ):
            yield

    return context


def checkify_as(primitive: Any, jaxpr_of: Callable[[dict[str, Any]], Any]) -> None:
    """`checkify` goes through `jaxpr_of(parameters)` in the primitive's place."""

    def rule(*args: Any, **params: Any) -> tuple[Any, list[Any]]:
        jaxpr = jaxpr_of(params)
        first = len(args) - len(jaxpr.in_avals)
        *context, error, enabled = args[:first]  # JAX 0.11 has a context.
        error, results = _checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *args[first:])
        return error, [*results]

    _checkify.error_checks[primitive] = rule


def differentiate_as(primitive: Any, jaxpr_of: Callable[[dict[str, Any]], Any]) -> None:
    """Differentiation goes through `jaxpr_of(parameters)` in the primitive's place.

    A JVP rule would not do: JAX cannot split what that gives for a program with refs.
    """
    usually = primitive.bind_with_trace

    def bind(trace: Any, args: Sequence[Any], avals: Any, params: dict[str, Any]) -> Any:
        differentiates = isinstance(trace, _ad.JVPTrace | _ad.LinearizeTrace)
        tangents = (trace.to_primal_tangent_pair(x)[1] for x in args if differentiates)
        has_refs = not all(isinstance(aval, _core.ShapedArray) for aval in avals)
        if not (differentiates and has_refs) and all(type(t) is _ad.Zero for t in tangents):
            return usually(trace, args, avals, params)
        with _core.set_current_trace(trace):
            return _core.jaxpr_as_fun(jaxpr_of(params))(*args)

    primitive.bind_with_trace = bind


def with_results(closed: Any, results: Sequence[Any]) -> Any:
    jaxpr = closed.jaxpr
    own = jaxpr.replace(outvars=[*results], debug_info=jaxpr.debug_info.with_unknown_names())
    return ClosedJaxpr(own, closed.consts)


def transpose_jaxpr(closed: Any, args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    return [*_ad.backward_pass(closed.jaxpr, False, closed.consts, args, cotangents)]


def like_a_call(primitive: Any, split: Callable[..., Any] | None = None) -> None:
    """Gives it the types and effects of its `call_jaxpr`, whose refs and hijax types JAX may lower.

    Args:
      split: its rule of partial evaluation. With one, checkpoints look inside it too.
    """

    def types(*_: Any, call_jaxpr: Any, **others: Any) -> Any:
        return call_jaxpr.out_avals, _core.positional_effects(call_jaxpr)

    def without_refs(*args: Any, call_jaxpr: Any, **others: Any) -> Any:
        return _discharge._discharge_rules[_core.closed_call_p](*args, call_jaxpr=call_jaxpr)

    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(types)
    primitive.is_high = lambda *_, call_jaxpr, **others: call_jaxpr.jaxpr.is_high
    primitive.to_lojax = lambda *args, call_jaxpr, **others: _core.jaxpr_as_fun(call_jaxpr)(*args)
    _discharge.register_discharge_rule(primitive)(without_refs)
    if split:
        _partial_eval.custom_partial_eval_rules[primitive] = split
        _partial_eval.dce_rules[primitive] = _partial_eval.dce_jaxpr_closed_call_rule
        _partial_eval.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(
            _partial_eval.closed_call_partial_eval_custom_rule, "call_jaxpr", lambda *a: a[-2:]
        )


def can_make_nan(primitive: Any) -> None:
    """`checkify` checks the primitive's results, as it does those of arithmetic."""
    _checkify.error_checks[primitive] = functools.partial(_checkify.nan_error_check, primitive)


def with_weak_type(x: Any, weak: bool) -> Any:
    aval = jax.typeof(x)
    if aval.weak_type == weak:
        return x
    cast = jax.lax.convert_element_type_p
    return cast.bind(x, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def is_unspecified(sharding: Any) -> bool:
    """Whether an entry of a `jit` equation's shardings leaves the choice to JAX."""
    return isinstance(sharding, _shardings.UnspecifiedValue)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many constants and how many carries a `scan` equation has."""
    if "num_carry" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def jit_like(jitted: Any, wrap: Callable[[Any], Any]) -> Any:
    """`jit(wrap(function))` with the options of `jitted`, or None if that is no result of `jit`."""
    if not isinstance(jitted, jax.stages.Wrapped) or not hasattr(type(jitted), "_cache_size"):
        return None
    return _pjit._cpp_pjit(wrap(jitted._fun), jitted._jit_info)  # type: ignore[attr-defined]


@contextlib.contextmanager
def writing_no_cache() -> Iterator[None]:
    with _config.persistent_cache_min_compile_time_secs(math.inf):
        yield


# What follows is how `jax.experimental.custom_partitioning` talks to XLA. That puts a pointer into
# the program, and cannot be used inside a `shard_map`.


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    def register(**plugin: Any) -> None:
        _xla_client.register_custom_call_partitioner(
            target, lambda sharding, *_: sharding, partition, lambda *_: None, False, **plugin
        )

    register()
    _xla_bridge.register_plugin_callbacks(register)


def has_sharding_rules() -> bool:
    """Whether the partitioner is Shardy, as it is by default."""
    return bool(jax.config.values.get("jax_use_shardy_partitioner", True))


def sharding_rule(text: str, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    rule = _rules.str_to_sdy_sharding_rule(text)
    return _rules.sdy_sharding_rule_to_mlir(rule, list(operands), list(results))


def ir_type(ctx: Any, aval: Any) -> Any:
    return _mlir.aval_to_ir_type(ctx.module_context, aval)


def hlo_sharding(sharding: jax.NamedSharding, rank: int) -> Any:
    return sharding._to_xla_hlo_sharding(rank)


def partition_spec(sharding: Any, mesh: Any) -> jax.P | None:
    """An `HloSharding` in terms of the axes of `mesh`, or None if it splits one or permutes it."""
    with contextlib.suppress(Exception):  # JAX raises half a dozen types, and asserts.
        (spec,) = _shardings.parse_flatten_op_sharding(sharding, mesh)
        rank = len(sharding.tile_assignment_dimensions()) - sharding.replicate_on_last_tile_dim()
        if hlo_sharding(jax.NamedSharding(mesh, spec), rank) == sharding:
            return spec
    return None


@contextlib.contextmanager
def on_each_device(mesh: Any) -> Iterator[None]:
    """Traces with every axis of `mesh` manual, and with no types for what varies over them."""
    manual = mesh.abstract_mesh.update_axis_types(
        dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Manual)
    )
    with (
        jax.sharding.use_abstract_mesh(manual),
        check_vma(False),
        _core.extend_axis_env_nd(mesh.shape.items()),
    ):
        yield


def lower_for_each_device(
    function: Callable[..., Any], blocks: Sequence[Any], mesh: Any, platforms: Sequence[str]
) -> bytes:
    """The module of `function` with every axis of `mesh` manual."""
    with on_each_device(mesh):
        module = _mlir.build_mlir_module_helper(
            jax.make_jaxpr(function)(*blocks),
            name="on_each_device",
            platforms=platforms,
            backend=None,
            axis_context=SPMDAxisContext(mesh, frozenset(mesh.axis_names)),
        )
    return _mlir.module_to_bytecode(module)
