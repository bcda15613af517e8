"""From a call and the place where it runs to its `Plan`: for lowering, and for `explain`."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from jax_custom_ar import _arguments, _connection, _driver
from jax_custom_ar._groups import Groups
from jax_custom_ar._plan import Plan, Request, choose
from jax_custom_ar._rows import AxisName
from jax_custom_ar._spec import Spec, Types, message_shape, result_types
from jax_custom_ar._topology import Topology

_FLAT_ROW_BYTES = 8192

# JAX's caches are keyed on it, so a program is lowered again under another declaration.
_declared = jax.make_user_context(None)


@contextlib.contextmanager
def declare_topology(topology: Topology) -> Iterator[None]:
    """Plans for `topology` instead of connecting, wherever a group has its number of ranks.

    It serves lowering and export for GPUs that are not at hand, and gives `fp8_wire` its islands
    off GPUs.
    """
    if not isinstance(topology, Topology):
        raise TypeError(f"topology is {topology!r}; pass a Topology")
    with _declared(topology):
        yield


def declared(world: int) -> Topology | None:
    topology = _declared.value
    return topology if topology is not None and topology.world == world else None


@dataclasses.dataclass(frozen=True)
class Place:
    """The ranks that a call is planned for."""

    topology: Topology
    workspace_bytes: int = _connection.DEFAULT_WORKSPACE_BYTES


def place(spec: Spec, groups: Groups, device_sets: Sequence[Sequence[jax.Device]]) -> Place:
    """Connects each of `device_sets` that is made of GPUs. Without any, assumes NVSwitch."""
    if topology := declared(groups.world):
        return Place(topology)
    multicast = spec.strategy == "multicast"
    connections = [
        _connection.implicit(devices, groups, multicast)
        for devices in device_sets
        if all(map(_driver.is_cuda, devices))
    ]
    connection = connections[0] if connections else _connection.latest(groups)
    if connection is not None and connection.gpus:
        return Place(connection.topology, connection.workspace_bytes)
    if connections:
        return Place(connections[0].topology)
    reason = "no GPUs are connected, so NVSwitch is assumed"
    return Place(Topology(groups.world, "nvswitch", reason, multicast=multicast))


def has_rows(spec: Spec) -> bool:
    """Whether the kernel must keep to the rows of `x`. A plain sum is cut wherever suits it."""
    return spec.norm or spec.source != "plain"


def request(spec: Spec, operands: Types) -> Request:
    """What the choice of strategy depends on. `operands` are one rank's."""
    shape, itemsize = message_shape(spec, operands), operands["x"].dtype.itemsize
    size = math.prod(shape)
    columns = shape[-1] if has_rows(spec) else min(size, _FLAT_ROW_BYTES // itemsize)
    gathered = 0
    if spec.shard_residual:
        row = dict(operands, x=jax.ShapeDtypeStruct((columns,), operands["x"].dtype))
        row.pop("residual", None)
        whole = spec.replace(source="plain", quant=spec.quant and spec.quant.linear())
        for name, result in result_types(whole, row).items():
            if name != "residual":
                gathered += -(-result.size * jax.dtypes.itemsize_bits(result.dtype) // 128) * 16
    return Request(
        strategy=spec.strategy,
        default_strategy=spec.default_strategy,
        rows=-(-size // max(columns, 1)),
        columns=columns,
        itemsize=itemsize,
        shard_residual=spec.shard_residual,
        gathered_row_bytes=gathered,
        vmap=spec.stacked is not None,
        epilogue=spec.norm,
    )


def explain(x: Any, mesh: Mesh | AbstractMesh, axis_name: AxisName, **options: Any) -> Plan:
    """How a call would run on `mesh`, and why.

    Args:
      x: one rank's input: an array, a `jax.ShapeDtypeStruct`, or an expert source of either.
      mesh: on GPUs it is connected, unless a topology has been declared.
      axis_name: the axis, or tuple of axes, to sum over.
      **options: those of `all_reduce_rms_norm`. With none but `strategy`, the call is `all_reduce`.
    """
    groups = Groups.of_mesh(mesh, axis_name)
    strategy = options.pop("strategy", "auto")
    build = _arguments.with_norm if options else _arguments.source
    shard_residual = options.pop("shard_residual", False)
    found: list[Any] = []

    def trace() -> None:
        def stand_in(leaf: Any) -> Any:
            abstract = isinstance(leaf, jax.ShapeDtypeStruct)
            return jnp.empty(leaf.shape, leaf.dtype) if abstract else leaf

        source, rest = jax.tree.map(stand_in, (x, options))
        spec, operands = build(source, **rest)
        spec = _arguments.across(spec, ("ranks",), groups.world, strategy, shard_residual)
        result_types(spec, operands)
        found.extend((spec, request(spec, operands)))

    jax.eval_shape(trace)
    spec, asked = found
    devices = list(mesh.devices.flat) if isinstance(mesh, Mesh) else []
    if spec.plain_jax:
        plan = choose(Topology(groups.world, "none"), asked)
        return dataclasses.replace(plan, reason="JAX_CUSTOM_AR_DISABLE is set")
    if devices and not all(map(_driver.is_cuda, devices)) and not declared(groups.world):
        return _plain_jax_plan(groups.world, asked)
    return choose(place(spec, groups, [devices] if devices else []).topology, asked)


def _plain_jax_plan(world: int, asked: Request) -> Plan:
    named = asked.default_strategy if asked.strategy == "auto" else asked.strategy
    strategy = "xla" if named == "xla" else "deterministic"
    plan = choose(Topology(world, "none"), dataclasses.replace(asked, strategy=strategy))
    reason = "the devices are not NVIDIA GPUs, so the call runs as plain JAX"
    if asked.strategy == "fp8_wire" and world > 1:
        return dataclasses.replace(plan, strategy="fp8_wire", exchange="fp8_wire", reason=reason)
    return dataclasses.replace(plan, reason=reason)
