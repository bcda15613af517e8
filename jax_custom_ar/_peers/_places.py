"""Finds out what `route` must know about a call's devices, and connects them if it must."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_custom_ar._base import _compat, _config
from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._matmul_call import MatmulCall
from jax_custom_ar._call._row_call import RowCall
from jax_custom_ar._call._source import PLAIN
from jax_custom_ar._peers import _connection, _driver, _setup
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._overlap import Aside, Work, plan_aside
from jax_custom_ar._planner._route import Place, Plan, needs_links, route
from jax_custom_ar._planner._topology import Topology

# JAX's caches are keyed on it, so a program is lowered again under another declaration.
_declared = jax.make_user_context(None)
_connecting = jax.make_user_context(True)
_HOPPER = 90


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


def settings() -> tuple[Topology | None, bool]:
    """The declared topology, and whether lowering may connect."""
    return _declared.value, _connecting.value


@contextlib.contextmanager
def settings_as(found: tuple[Topology | None, bool]) -> Iterator[None]:
    with _declared(found[0]), _connecting(found[1]):
        yield


def declared(world: int) -> Topology | None:
    topology = _declared.value
    return topology if topology is not None and topology.world == world else None


def _on_a_node(world: int) -> Place:
    return Place(topology=declared(world) or Topology(world, "nvswitch"))


def with_devices(mesh: Mesh | AbstractMesh | None) -> Mesh | None:
    """The mesh that an abstract one stands for, as `jit` shows no other to what it lowers.

    It is that of `jax.set_mesh`, or else the one that arrays are on. A wrong guess cannot give a
    wrong sum: a kernel checks that its device has the place that was connected.
    """
    if not isinstance(mesh, AbstractMesh) or mesh.abstract_device is None:
        return mesh if isinstance(mesh, Mesh) else None
    if (current := _compat.concrete_mesh()).shape_tuple == mesh.shape_tuple:
        return current
    shardings = {array.sharding for array in jax.live_arrays()}
    meshes = {s.mesh for s in shardings if isinstance(s, NamedSharding)}
    like = {m for m in meshes if isinstance(m, Mesh) and m.shape_tuple == mesh.shape_tuple}
    return like.pop() if len({tuple(m.devices.flat) for m in like}) == 1 else None


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is lowered for.

    Attributes:
      gpu: whether that is NVIDIA GPUs.
      mesh: the program's, if it has one.
      manual_axes: those of the enclosing `shard_map`s.
      devices: how many the program runs on.
      at_hand: False if the program will run elsewhere, as an exported one may.
      overlaps: whether its calls may run beside matmuls, where ours gain even if XLA's are faster.
    """

    gpu: bool
    mesh: Mesh | AbstractMesh | None = None
    manual_axes: Axes = ()
    devices: int = 1
    at_hand: bool = True
    overlaps: bool = False

    @property
    def shared(self) -> bool:
        """Whether the partitioner may still spread an array over several devices."""
        return any(size > 1 for size in self.free.values()) if self.mesh else self.devices > 1

    @property
    def can_ask(self) -> bool:
        """Whether the partitioner can say where it has put an array."""
        return bool(self.mesh and self.at_hand and _compat.has_sharding_rules())

    @property
    def on_hopper(self) -> bool:
        """Whether its GPUs are at hand, and of the kind that the kernels are tuned for."""
        gpus = filter(_driver.is_cuda, self._local_devices())
        return {_driver.get().gpu(device).architecture for device in gpus} == {_HOPPER}

    @property
    def free(self) -> dict[Hashable, int]:
        """The size of each mesh axis that is not manual."""
        sizes = self.mesh.shape if self.mesh else {}
        return {axis: size for axis, size in sizes.items() if axis not in self.manual_axes}

    def on_each_device(self) -> "Target":
        return dataclasses.replace(self, manual_axes=(*self.manual_axes, *self.free))

    def awaits_partitioner(self, call: Call) -> bool:
        """Whether the call's kernel must wait to be told its rows, or its rank its id."""
        if call.ranks.stacked is not None:
            return False
        return self.shared or bool(call.ranks.world > 1 and self.free)

    def groups(self, call: Call) -> Groups:
        if call.ranks.stacked is not None:
            return Groups.of_vmap(call.ranks.world)
        assert self.mesh is not None
        return Groups.of_mesh(self.mesh, call.axes)

    def plan(self, call: Call, operands: Types) -> Plan:
        """The plan of a call on one rank's `operands`."""
        if isinstance(call, MatmulCall):
            return self._with_matmuls(call, operands)
        return route(call.request(operands), self.place(call, operands))

    def on_gpus(self, call: Call, operands: Types) -> Plan:
        """The exchange's plan. Off GPUs it is what a node with NVSwitch would do."""
        if isinstance(call, MatmulCall):
            return self.on_gpus(call.inner, call.inner_types(operands))
        if self.gpu:
            return self.plan(call, operands)
        request = dataclasses.replace(call.request(operands), symbolic=False)
        return route(request, _on_a_node(call.ranks.world))

    def _with_matmuls(self, call: MatmulCall, operands: Types) -> Plan:
        inner = call.inner_types(operands)
        place = self.place(call.inner, inner)
        plan = route(call.inner.request(inner), place)
        reason = call.why_apart(operands) or self._why_no_matmuls(call, operands, plan, place)
        return dataclasses.replace(plan, matmuls_inside=not reason, matmuls_reason=reason)

    def _why_no_matmuls(self, call: MatmulCall, operands: Types, plan: Plan, place: Place) -> str:
        gpus = [*filter(_driver.is_cuda, self._local_devices())]
        if plan.route != "kernel":
            return "the call is not one kernel of ours"
        if self.awaits_partitioner(call):
            return "mesh axes beside the call's are automatic"
        if not gpus or not all(map(_setup.multiplies, gpus)):
            return "ours need a Hopper GPU at hand, and driver 555"
        if call.matmuls == "on":
            return ""
        if not self.on_hopper:
            return "ours are tuned only for Hopper"
        if place.topology is not None and place.topology.link == "shared_gpu":
            return "ours are slower where ranks share a GPU"
        if not _config.dependent_launch():
            return "ours gain by dependent launch, which is off here"
        return call.why_apart(operands, _driver.get().gpu(gpus[0]).name)

    def prefetches(self, call: MatmulCall, operands: Types, plan: Plan) -> bool:
        """Whether a call that leaves its matmuls to XLA brings the next weight into the cache."""
        alone = plan.route == "kernel" and not self.awaits_partitioner(call)
        return alone and self.on_hopper and call.may_prefetch(operands, plan.exchange)

    def aside(self, call: Call, operands: Types, divisible: bool = False) -> Aside | None:
        """How the call would run on the side stream, unless it cannot or that would not pay.

        Off GPUs it is what a node with NVSwitch would do.

        Args:
          divisible: whether its epilogue may be left for after the finish.
        """
        ranks = call.ranks
        placed = ranks.world > 1 and ranks.stacked is None and not self.awaits_partitioner(call)
        if not (placed and self.at_hand) or type(call) not in (Call, RowCall):
            return None
        arrays = *operands.values(), *call.result_types(operands).values()
        nbytes = sum(a.size * a.dtype.itemsize for a in arrays)
        apart = divisible and call.has_epilogue and call.source == PLAIN and not ranks.has_owners
        alone = call.sum_alone().request({"x": operands["x"]}) if apart else None
        place = self.place(call, operands) if self.gpu else _on_a_node(ranks.world)
        work = Work(call.request(operands), nbytes, call.operations, alone)
        return plan_aside(work, place, _config.overlap())

    def place(self, call: Call, operands: Types) -> Place:
        gpus = filter(_driver.is_cuda, self._local_devices()) if self.gpu else ()
        reasons = () if call.disabled else map(_setup.why_no_kernels, gpus)
        place = Place(
            gpu=self.gpu,
            no_kernels=next(filter(None, reasons), ""),
            unplaced=self.awaits_partitioner(call) and not self.can_ask,
            topology=declared(call.ranks.world),
        )
        if place.topology is None and needs_links(call.request(operands), place):
            return self._connected(call, place)
        return place

    def _local_devices(self) -> list[jax.Device]:
        """This process's devices that the program is most likely to run on."""
        if not self.at_hand:
            return []
        if isinstance(self.mesh, Mesh):
            return list(self.mesh.local_devices)
        return [_connection.default_device()]

    def _connected(self, call: Call, place: Place) -> Place:
        """Connects each set of devices that is made of GPUs. Without any, assumes NVSwitch."""
        device_sets: Sequence[Sequence[jax.Device]] = []
        if call.ranks.stacked is not None:
            device_sets = [[device] for device in self._local_devices()]
        elif self.at_hand and (mesh := with_devices(self.mesh)) and mesh.local_devices:
            device_sets = [list(mesh.devices.flat)]
        groups, multicast = self.groups(call), call.ranks.strategy == "multicast"
        connections = [
            _connection.implicit(devices, groups, multicast)
            for devices in device_sets
            if _connecting.value and all(map(_driver.is_cuda, devices))
        ]
        found = connections[0] if connections else _connection.latest(groups)
        if found is not None and (found.gpus or connections):
            return dataclasses.replace(
                place,
                topology=found.topology,
                workspace_bytes=found.workspace_bytes,
                multiprocessors=found.multiprocessors,
            )
        reason = "no GPUs are connected, so NVSwitch is assumed"
        assumed = Topology(groups.world, "nvswitch", reason, multicast=multicast)
        return dataclasses.replace(place, topology=assumed)
