"""The links that a group is planned for, and what the cost model projects on them."""

import dataclasses

import jax

from jax_custom_ar._fuse.report._groups import Partitions
from jax_custom_ar._fuse.report._hlo import Array
from jax_custom_ar._peers import _connection, _places
from jax_custom_ar._planner import _cost_model
from jax_custom_ar._planner._exchanges import EXCHANGES, PSUM
from jax_custom_ar._planner._groups import Groups
from jax_custom_ar._planner._route import Place, Plan, flat, route
from jax_custom_ar._planner._strategies import Request
from jax_custom_ar._planner._topology import Topology

_MODELLED_LINKS = ("nvswitch", "nvlink", "pcie")


@dataclasses.dataclass(frozen=True)
class Links:
    """`origin` ends a sentence that says how `topology` is known."""

    topology: Topology
    origin: str

    @classmethod
    def of(cls, world: int, groups: Partitions = ()) -> "Links":
        """Those that lowering plans for, where it may not connect."""
        if declared := _places.declared(world):
            return cls(declared, "as declared")
        connection = _connection.latest(Groups(groups)) if groups else None
        if connection is not None and connection.gpus:
            return cls(connection.topology, "as connected")
        other = _places.settings()[0]
        why = (
            f"the declared topology has {other.world} ranks" if other else "no topology is declared"
        )
        return cls(Topology(world, "nvswitch"), f"an assumption: {why}")

    def __str__(self) -> str:
        topology = self.topology
        return f"Groups of {topology.world} are planned for {topology.link!r}, {self.origin}."

    def plan(self, request: Request) -> Plan:
        return route(request, Place(topology=self.topology))

    def saving_us(self, exchange: str, request: Request) -> float | None:
        """Of one run by `exchange` over one by `psum`, or None if there is no model of that."""
        ours, topology = EXCHANGES.get(exchange), self.topology
        if ours is None:
            return None
        # A table has timed whole all-reduces, each with its epilogue.
        table = None if request.shard_residual else _cost_model.measured(topology)
        if table is not None and ours.id in table and PSUM.id in table:
            return table.time_us(PSUM.id, request.nbytes) - table.time_us(ours.id, request.nbytes)
        if topology.link not in _MODELLED_LINKS:
            return None
        xla, own = (_cost_model.projected_us(each, request, topology) for each in (PSUM, ours))
        return xla - own


def resized(request: Request, result: Array) -> Request:
    """`request` for the exchange that gives a device `result`."""
    assert request.world is not None
    size = result.size * (request.world if request.halves == "scatter" else 1)
    # Without a norm, rows are cut so that each rank has its share.
    share = size // request.world if request.shard_residual else size
    columns = max(result.shape[-1] if request.epilogue and result.shape else share, 1)
    itemsize = max(jax.dtypes.itemsize_bits(result.dtype) // 8, 1)
    sized = dataclasses.replace(request, rows=size // columns, columns=columns, itemsize=itemsize)
    sized = dataclasses.replace(sized, gathered_row_bytes=sized.row_bytes)
    return sized if request.epilogue or request.shard_residual else flat(sized)
