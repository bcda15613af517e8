"""Finds out what `route` must know about a call's devices, and connects them if it must."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import jax
from jax.sharding import AbstractMesh, Mesh

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._peers import _connection, _driver, _setup
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._route import Place, Plan, needs_links, route
from jax_custom_ar._planner._topology import Topology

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
class Target:
    """What a program is lowered for.

    Attributes:
      gpu: whether that is NVIDIA GPUs.
      mesh: that of the enclosing `shard_map`, if there is one, and `manual_axes` are its own.
      devices: how many the program runs on.
      at_hand: False if the program will run elsewhere, as an exported one may.
    """

    gpu: bool
    mesh: Mesh | AbstractMesh | None = None
    manual_axes: Axes = ()
    devices: int = 1
    at_hand: bool = True

    def groups(self, call: Call) -> Groups:
        if call.ranks.stacked is not None:
            return Groups.of_vmap(call.ranks.world)
        assert self.mesh is not None
        return Groups.of_mesh(self.mesh, call.axes)

    def plan(self, call: Call, operands: Types) -> Plan:
        """The plan of a call on one rank's `operands`."""
        request, place = call.request(operands), self._place(call)
        if place.topology is None and needs_links(request, place):
            place = self._connected(call, place)
        return route(request, place)

    def _local_devices(self) -> list[jax.Device]:
        """This process's devices that the program is most likely to run on."""
        if not self.at_hand:
            return []
        if isinstance(self.mesh, Mesh):
            return list(self.mesh.local_devices)
        return [_connection.default_device()]

    def _place(self, call: Call) -> Place:
        sizes = dict(self.mesh.shape) if self.mesh and self.manual_axes else {}
        automatic = tuple(axis for axis in sizes if axis not in self.manual_axes)
        gpus = filter(_driver.is_cuda, self._local_devices()) if self.gpu else ()
        reasons = () if call.disabled else map(_setup.why_no_kernels, gpus)
        return Place(
            gpu=self.gpu,
            no_kernels=next(filter(None, reasons), ""),
            automatic_axes=automatic,
            partitioned=any(sizes[axis] > 1 for axis in automatic) if sizes else self.devices > 1,
            topology=declared(call.ranks.world),
        )

    def _connected(self, call: Call, place: Place) -> Place:
        """Connects each set of devices that is made of GPUs. Without any, assumes NVSwitch."""
        device_sets: Sequence[Sequence[jax.Device]] = []
        if call.ranks.stacked is not None:
            device_sets = [[device] for device in self._local_devices()]
        elif isinstance(self.mesh, Mesh) and self._local_devices():
            device_sets = [list(self.mesh.devices.flat)]
        groups, multicast = self.groups(call), call.ranks.strategy == "multicast"
        connections = [
            _connection.implicit(devices, groups, multicast)
            for devices in device_sets
            if all(map(_driver.is_cuda, devices))
        ]
        found = connections[0] if connections else _connection.latest(groups)
        if found is not None and (found.gpus or connections):
            return dataclasses.replace(
                place, topology=found.topology, workspace_bytes=found.workspace_bytes
            )
        reason = "no GPUs are connected, so NVSwitch is assumed"
        assumed = Topology(groups.world, "nvswitch", reason, multicast=multicast)
        return dataclasses.replace(place, topology=assumed)
