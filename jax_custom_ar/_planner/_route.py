"""What a call runs as. Lowering, `explain`, the log and the warnings all read `route`'s answer."""

import dataclasses
from typing import Literal

from jax_custom_ar._planner import _exchanges, _long_messages
from jax_custom_ar._planner._exchanges import ALL_GATHER, NONE, PIPELINES, PSUM
from jax_custom_ar._planner._strategies import DEFAULT_WORKSPACE_BYTES, Choice, Request, choose
from jax_custom_ar._planner._topology import Topology

_FLAT_ROW_BYTES = 8192
# A workspace has room for one row of every rank if those rows are at most this part of it.
_WIDEST_ROW_SHARE = 18

Route = Literal["kernel", "flat_kernel", "collective", "plain_jax", "empty"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs, and why.

    Attributes:
      strategy: the strategy that runs, or "all_gather" for an all-gather and the ordered sum.
      reason: why it was chosen.
      wire_bytes: the payload that the busiest rank puts on its links.
      exchange: the variant of `strategy` that runs; "none" for a single rank.
      fallback: whether a strategy was named that this group cannot run.
      route: "kernel" is one kernel of ours. "flat_kernel" is our plain all-reduce, and
        "collective" one of XLA's, with the rest of the call in kernels of ours. "plain_jax" has
        no kernel of ours, and "empty" has nothing to compute.
      warning: the text of the `FallbackWarning` that lowering gives, if any.
      islands: the two sets of ranks that sum among themselves first, if there are such.
      multiprocessors: the most that its kernel takes, or 0 for all that the group may.
      matmuls_inside: whether the call runs the matmuls on either side of it.
      matmuls_reason: why XLA runs them, if the call has such and does not.
    """

    strategy: str
    reason: str
    wire_bytes: int
    exchange: str
    fallback: bool = False
    route: Route = "kernel"
    warning: str = ""
    islands: tuple[tuple[int, ...], ...] = ()
    matmuls_inside: bool = False
    matmuls_reason: str = ""
    multiprocessors: int = 0

    @property
    def exact(self) -> bool:
        """Whether the sum is the float32 one in rank order, whatever the batch or run."""
        return _exchanges.by_id(self.exchange).exact

    @property
    def ours(self) -> bool:
        """Whether none of XLA's collectives does the exchange."""
        return self.route not in ("collective", "plain_jax")

    def __str__(self) -> str:
        variant = [self.exchange] * (self.exchange not in (self.strategy, NONE.id))
        traits = ", ".join([*variant, _exchanges.by_id(self.exchange).bits])
        said = [
            f"{self.strategy} ({traits}), {self.wire_bytes:,} bytes sent by a rank: {self.reason}"
        ]
        said += ["the matmuls run inside the call"] * self.matmuls_inside
        said += [f"XLA runs the matmuls, since {self.matmuls_reason}"] * bool(self.matmuls_reason)
        return "; ".join(said)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a call runs.

    Attributes:
      gpu: whether the devices are NVIDIA GPUs.
      no_kernels: why those GPUs cannot run our kernels, or nothing.
      unplaced: whether the arrays are left to XLA's partitioner, which cannot be asked where it
        puts them. That is so in an exported program.
      mixed_axes: whether the call sums over a `vmap` axis together with others.
      topology: the group's links. `route` needs them only if `needs_links` says so.
      multiprocessors: the most that a rank may take, if the group is connected.
    """

    gpu: bool = True
    no_kernels: str = ""
    unplaced: bool = False
    mixed_axes: bool = False
    topology: Topology | None = None
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES
    multiprocessors: int | None = None


def flat(request: Request) -> Request:
    """The plain sum of the same elements, in the rows that planning assumes for one."""
    size = request.rows * request.columns
    columns = min(size, _FLAT_ROW_BYTES // request.itemsize)
    return dataclasses.replace(
        request,
        rows=-(-size // max(columns, 1)),
        columns=columns,
        keeps_rows=False,
        epilogue=False,
        shard_residual=False,
        halves="both",
        pipelines=size * request.itemsize % 16 == 0,
    )


def needs_links(request: Request, place: Place) -> bool:
    """Whether the plan depends on the group's links, which only connecting finds out."""
    return _without_links(request, place) is None


def route(request: Request, place: Place) -> Plan:
    if plan := _without_links(request, place):
        return plan
    topology = place.topology
    assert topology is not None
    within = dataclasses.replace(
        request, workspace_bytes=place.workspace_bytes, multiprocessors=place.multiprocessors
    )
    choice = choose(topology, within)
    widest = place.workspace_bytes // (_WIDEST_ROW_SHARE * topology.world)
    if choice.exchange.ours and request.keeps_rows and request.row_bytes > widest:
        if request.halves == "gather":
            choice = Choice(ALL_GATHER, "a row is too wide for the workspace")
            return _plan(choice, request, place, "collective")
        plan = route(flat(request), place)
        return dataclasses.replace(
            plan,
            route="flat_kernel" if plan.route == "kernel" else plan.route,
            reason=f"a row is too wide for the workspace, so the sum goes first; {plan.reason}",
        )
    way: Route = "kernel" if choice.exchange.ours else "collective"
    warning = choice.reason if choice.fallback else ""
    unmeasured = topology.link == "unknown" and topology.tuning is None
    if unmeasured and request.named == "auto" and choice.exchange is PSUM:
        warning = (
            f"auto runs as psum, since {topology.reason}. Run `python -m jax_custom_ar tune`, or "
            "pass a topology to connect"
        )
    return _plan(choice, request, place, way, warning)


def _without_links(request: Request, place: Place) -> Plan | None:
    def by_name(way: Route, reason: str) -> Plan:
        return _plan(_by_name(request, place, reason), request, place, way)

    if place.mixed_axes:
        return by_name("collective", "one launch can hold the ranks of one vmap axis, and no more")
    if request.nbytes == 0:
        return _plan(Choice(NONE, "the message is empty"), request, place, "empty")
    if request.disabled:
        return by_name("plain_jax", "JAX_CUSTOM_AR_DISABLE is set")
    if not place.gpu:
        reason = "the devices are not NVIDIA GPUs, so the call runs as plain JAX"
        return by_name("plain_jax", reason)
    if request.world is None and place.unplaced:
        return by_name("plain_jax", "XLA would gather the arrays to give them to a kernel")
    if request.symbolic:
        raise ValueError("x has a symbolic shape; the kernels are planned for concrete sizes")
    obstacle = place.no_kernels
    if place.unplaced:
        obstacle = "an exported program cannot ask XLA's partitioner; make every mesh axis manual"
    if obstacle:
        choice = choose(Topology(request.world or 1, "none", obstacle), request)
        warning = f"calls run as plain JAX and XLA's collectives: {obstacle}"
        return _plan(choice._replace(reason=warning), request, place, "plain_jax", warning)
    if (request.world or 1) == 1:
        return _plan(choose(Topology(1), request), request, place, "kernel")
    return None


def _by_name(request: Request, place: Place, reason: str) -> Choice:
    """The arithmetic of the named strategy, where no kernel of ours does the exchange."""
    if (request.world or 1) == 1:
        return Choice(NONE, reason)
    if request.named == PSUM.strategy or (request.named == "auto" and not request.vmap):
        return Choice(PSUM, reason)
    lossy = [e for e in _exchanges.variants(request.strategy) if e.bits == "lossy"]
    if not lossy:
        return Choice(ALL_GATHER, reason)
    on_gpus = place.topology and choose(place.topology, request).exchange
    return Choice(on_gpus if on_gpus and on_gpus in lossy else lossy[0], reason)


def _plan(choice: Choice, request: Request, place: Place, way: Route, warning: str = "") -> Plan:
    exchange = choice.exchange
    return Plan(
        strategy=exchange.strategy,
        reason=choice.reason,
        wire_bytes=exchange.wire_bytes(request.world or 1, request),
        exchange=exchange.id,
        fallback=choice.fallback,
        route=way,
        warning=warning,
        islands=place.topology.islands if place.topology and exchange.needs == "islands" else (),
        multiprocessors=_long_messages.MULTIPROCESSORS if exchange in PIPELINES else 0,
    )
