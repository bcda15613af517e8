"""Chooses a group's exchange. It is pure, so ranks with one topology reach one choice."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from jax_custom_ar._planner import _cost_model, _exchanges, _long_messages
from jax_custom_ar._planner._exchanges import (
    ALL_GATHER,
    EXCHANGES,
    NONE,
    PIPELINES,
    PSUM,
    TWO_SHOT,
    Exchange,
    Message,
)
from jax_custom_ar._planner._long_messages import LONG_BYTES
from jax_custom_ar._planner._topology import Topology

MAX_WORLD = 72
DEFAULT_WORKSPACE_BYTES = 128 << 20
_MOST_IN_AN_ISLAND = 8

# Exact bits are given up only for a gain that is larger than the estimate's own error.
_MODEL_MARGIN = 1.2
_MEASURED_MARGIN = 1.03
_PIPELINE_REASON = "a pipeline fills the link better for so long a message"


@dataclasses.dataclass(frozen=True)
class Request(Message):
    """One call, as far as its plan depends on it.

    Attributes:
      strategy: what the caller named.
      default_strategy: JAX_CUSTOM_AR_STRATEGY, which replaces "auto".
      vmap: whether the ranks are a `vmap` axis on one GPU.
      world: the number of ranks, or None for a call that has no collective.
      keeps_rows: False for a plain sum, which is cut into rows wherever suits the kernel.
      disabled: whether JAX_CUSTOM_AR_DISABLE was set.
      symbolic: whether the shape is unknown, so that `rows` and `columns` mean nothing.
      workspace_bytes, multiprocessors: what the group may take. None is a whole GPU.
    """

    strategy: str = "auto"
    default_strategy: str = "auto"
    vmap: bool = False
    world: int | None = None
    keeps_rows: bool = True
    disabled: bool = False
    symbolic: bool = False
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES
    multiprocessors: int | None = None

    @property
    def named(self) -> str:
        return self.default_strategy if self.strategy == "auto" else self.strategy


class Choice(NamedTuple):
    exchange: Exchange
    reason: str
    fallback: bool = False


def choose(topology: Topology, request: Request) -> Choice:
    if topology.world == 1:
        return Choice(NONE, "a single rank has nothing to exchange")
    name, from_variable = request.named, request.strategy == "auto"
    if name == "auto":
        return _auto(topology, request)
    asked = f"JAX_CUSTOM_AR_STRATEGY={name}" if from_variable else f"strategy={name!r}"
    if name == "deterministic":
        exchange, reason, _ = _deterministic(topology, request)
        return Choice(exchange, f"{asked} was given, and {reason}")

    first, *others = named = _exchanges.variants(name)
    if obstacle := _lacks(topology, first):
        exchange = ALL_GATHER if first.exact else _auto(topology, request).exchange
        return Choice(
            exchange, f"{asked} cannot run, so {exchange.strategy} does: {obstacle}", True
        )
    if request.shard_residual and _exchanges.has_no_owners(name):
        reason = f"{asked} gives way: a sharded residual needs two_shot"
        return Choice(
            _variant(_exchanges.variants(TWO_SHOT.strategy), topology, request)[0], reason
        )
    exchange, detail = _variant(named, topology, request) if others else (first, "")
    if exchange.bits == "lossy" and from_variable:
        return _if_it_gains(exchange, asked, topology, request)
    if exchange.needs == "multicast" and request.vmap:
        detail += "; under vmap, unicast stores stand in for the switch"
    return Choice(exchange, f"{asked} was given{detail}")


def _lacks(topology: Topology, exchange: Exchange) -> str:
    """Why the group cannot run `exchange`, or nothing."""
    if not exchange.ours:
        return ""
    if not topology.has_peers:
        return f"the group has no peer access ({topology.reason})"
    if topology.world > MAX_WORLD:
        return f"the kernels serve up to {MAX_WORLD} ranks, and the group has {topology.world}"
    if exchange.needs == "multicast" and not topology.multicast:
        return f"the group has no multicast ({topology.multicast_reason or topology.reason})"
    # Islands spare the link between sockets, which only PCIe traffic crosses.
    sizes = [len(island) for island in topology.islands]
    two_islands = topology.over_pcie and len(sizes) == 2 and 2 <= sizes[0] == sizes[1]
    if exchange.needs == "islands" and not two_islands:
        return "it needs two equal NUMA islands on PCIe"
    if exchange.needs == "islands" and sizes[0] > _MOST_IN_AN_ISLAND:
        return f"an island has at most {_MOST_IN_AN_ISLAND} ranks"
    return ""


def _no_kernels(topology: Topology) -> str:
    return _lacks(topology, EXCHANGES["one_shot"])


def _usable(exchanges: Iterable[Exchange], topology: Topology, request: Request) -> list[Exchange]:
    suited = (e for e in exchanges if e.shards_residual or not request.shard_residual)
    unsuited = () if _long_messages.suits_a_pipeline(request) else PIPELINES
    return [e for e in suited if not _lacks(topology, e) and e not in unsuited]


def _room(topology: Topology, request: Request) -> tuple[int, int, int | None]:
    return topology.world, request.workspace_bytes, request.multiprocessors


def _pipeline(topology: Topology, request: Request) -> Exchange | None:
    """The one that is the exact exchange for the call, where no table says otherwise."""
    if not _long_messages.needs_a_pipeline(request, *_room(topology, request)):
        return None
    return _usable(PIPELINES, topology, request)[0 if request.halves == "scatter" else -1]


def _tuned(exchanges: Iterable[Exchange], topology: Topology) -> list[Exchange]:
    """Those of `exchanges` that have been measured on this group."""
    table = _cost_model.measured(topology)
    return [exchange for exchange in exchanges if table is not None and exchange.id in table]


def _variant(named: list[Exchange], topology: Topology, request: Request) -> tuple[Exchange, str]:
    """One of a strategy's exchanges, and the end of a sentence that says why."""
    usable = _usable(named, topology, request)
    if TWO_SHOT in named and len(usable := _tuned(usable, topology)) < 2:
        needed = _pipeline(topology, request)
        return (needed, f", and {_PIPELINE_REASON}") if needed else (TWO_SHOT, "")
    if any(exchange.needs == "islands" for exchange in named):
        # The cost model knows nothing of the link between sockets.
        if len(usable) == 1:
            return usable[0], ""
        if _tuned(usable, topology) != usable:
            return usable[-1], ", and each of the two NUMA islands sums its own ranks first"
    exchange, reason, _ = _fastest(usable, topology, request)
    return exchange, f", and {reason}"


def _deterministic(topology: Topology, request: Request) -> Choice:
    if obstacle := _no_kernels(topology):
        return Choice(ALL_GATHER, obstacle)
    exact = _usable((e for e in EXCHANGES.values() if e.exact), topology, request)
    tuned = _tuned(exact, topology)
    # A table with no kernel in it cannot show that XLA's collectives beat them.
    has_kernel = any(exchange.ours for exchange in tuned)
    if not has_kernel and (pipeline := _pipeline(topology, request)):
        return Choice(pipeline, _PIPELINE_REASON)
    return _fastest(tuned if has_kernel else [e for e in exact if e.untuned], topology, request)


def _auto(topology: Topology, request: Request) -> Choice:
    if request.vmap:
        exchange, reason, _ = _deterministic(topology, request)
        return Choice(exchange, f"under vmap auto is deterministic, and {reason}")
    if obstacle := _no_kernels(topology):
        return Choice(PSUM, obstacle)
    lossless = _usable((e for e in EXCHANGES.values() if e.bits != "lossy"), topology, request)
    lossless.sort(key=lambda exchange: not exchange.exact)
    tuned = _tuned(lossless, topology)
    linked = topology.link != "shared_gpu"
    too_slow = _long_messages.why_too_slow(request, *_room(topology, request), linked)
    # A table times all-reduces. It shows a long one to gain only if it has XLA's time too.
    proves = (PSUM in tuned and not request.shard_residual) or request.nbytes <= LONG_BYTES
    if any(exchange.ours for exchange in tuned) and proves:
        return _unless_xla_is_faster(tuned, topology, request)
    if too_slow:
        return Choice(PSUM, too_slow)
    if topology.over_pcie:
        return Choice(
            PSUM,
            "over PCIe, auto uses the kernels only once `python -m jax_custom_ar tune` has "
            f"measured them ({topology.reason})",
        )
    pipeline = _pipeline(topology, request)
    untuned = [pipeline, PSUM] if pipeline else [e for e in lossless if e.untuned]
    return _unless_xla_is_faster(untuned, topology, request)


def _unless_xla_is_faster(
    exchanges: list[Exchange], topology: Topology, request: Request
) -> Choice:
    """As `_fastest`, but exact bits are no reason to be slower than `psum`."""
    choice = _fastest(exchanges, topology, request)
    times, _, source = _estimate(exchanges, topology, request)
    if PSUM not in times or times[choice.exchange] <= times[PSUM]:
        return choice
    best = min(times, key=times.__getitem__)
    return Choice(best, f"{best.id} is fastest ({source}: {_listed(times)})")


def _if_it_gains(lossy: Exchange, asked: str, topology: Topology, request: Request) -> Choice:
    usual = _auto(topology, request)
    times, margin, source = _estimate([usual.exchange, lossy], topology, request)
    figures = f"{source}: {_listed(times)}"
    if times[lossy] * margin < times[usual.exchange]:
        return Choice(lossy, f"{asked} was given, and this message gains by it ({figures})")
    return Choice(
        usual.exchange, f"{asked} gains too little on this message ({figures}); {usual.reason}"
    )


def _fastest(exchanges: list[Exchange], topology: Topology, request: Request) -> Choice:
    """The quickest of `exchanges`, where an exact one wins a close race and the first a tie."""
    if len(exchanges) == 1:
        return Choice(exchanges[0], f"{exchanges[0].id} is the only candidate for this call")
    times, margin, source = _estimate(exchanges, topology, request)
    best = min(times, key=lambda exchange: times[exchange] * (1 if exchange.exact else margin))
    verdict = "is fastest" if times[best] == min(times.values()) else "is exact and nearly as fast"
    return Choice(best, f"{best.id} {verdict} ({source}: {_listed(times)})")


def _estimate(
    exchanges: list[Exchange], topology: Topology, request: Request
) -> tuple[dict[Exchange, float], float, str]:
    """µs for each exchange, the margin and the source. Measured and projected never mix."""
    table = _cost_model.measured(topology)
    if table is not None and _tuned(exchanges, topology) == exchanges:
        times = {exchange: table.time_us(exchange.id, request.nbytes) for exchange in exchanges}
        return times, _MEASURED_MARGIN, "from the tuning table"
    times = {each: _cost_model.projected_us(each, request, topology) for each in exchanges}
    return times, _MODEL_MARGIN, "projected"


def _listed(times: dict[Exchange, float]) -> str:
    return ", ".join(f"{e.id} {times[e]:.1f} us" for e in sorted(times, key=times.__getitem__))
