"""Chooses how a call runs. `choose` is pure, so ranks with one topology reach one plan."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jax_custom_ar import _cost_model
from jax_custom_ar._config import STRATEGIES
from jax_custom_ar._topology import Topology

MAX_WORLD = 16

_WORD = 16
_ONE_SHOTS = ("one_shot", "one_shot_pull")
_EXACT = (*_ONE_SHOTS, "two_shot", "all_gather")
_MULTICAST = ("multicast_one_shot", "multicast_two_shot")
_FP8 = ("fp8_wire", "fp8_wire_islands")
_WITH_SHARDED_RESIDUAL = ("two_shot", "fp8_wire", "multicast_two_shot", "psum", "all_gather")
_STRATEGY_OF = {
    "none": "deterministic",
    "psum": "xla",
    **dict.fromkeys(_MULTICAST, "multicast"),
    **dict.fromkeys(_FP8, "fp8_wire"),
}
# Exact bits are given up only for a gain that is larger than the estimate's own error.
_MODEL_MARGIN = 1.2
_MEASURED_MARGIN = 1.03


@dataclasses.dataclass(frozen=True)
class Request:
    """One call, as far as the choice depends on it.

    Attributes:
      strategy: what the caller named.
      default_strategy: JAX_CUSTOM_AR_STRATEGY, which replaces "auto".
      rows, columns, itemsize: one rank's message.
      shard_residual: whether a row's owner runs the epilogue and sends finished outputs.
      gathered_row_bytes: norm, quant and scales of one row; read with `shard_residual` only.
      vmap: whether the ranks are a `vmap` axis on one GPU.
      epilogue: False for a plain all-reduce, where no second kernel follows `psum`.
    """

    strategy: str = "auto"
    default_strategy: str = "auto"
    rows: int = 1
    columns: int = 1
    itemsize: int = 2
    shard_residual: bool = False
    gathered_row_bytes: int = 0
    vmap: bool = False
    epilogue: bool = True

    def __post_init__(self) -> None:
        for name in ("strategy", "default_strategy"):
            if (value := getattr(self, name)) not in STRATEGIES:
                raise ValueError(f"{name} is {value!r}; use one of {', '.join(STRATEGIES)}")
        for name, least in (
            ("rows", 0),
            ("columns", 0),
            ("itemsize", 1),
            ("gathered_row_bytes", 0),
        ):
            if (value := getattr(self, name)) < least:
                raise ValueError(f"{name} is {value}; use at least {least}")
        if self.shard_residual and self.strategy in _ONE_SHOTS:
            raise ValueError(
                f"strategy is {self.strategy!r}, but shard_residual=True needs an owner for each "
                "row; use 'two_shot' or 'auto'"
            )

    @property
    def row_bytes(self) -> int:
        return _words(self.columns * self.itemsize, _WORD)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a call runs, and why.

    Attributes:
      strategy: the strategy that runs, or "all_gather" for an all-gather and the ordered sum.
      reason: why it was chosen.
      wire_bytes: the payload that the busiest rank puts on its links.
      exchange: the variant of `strategy` that runs; "none" for a single rank.
      fallback: whether a strategy was named that this group cannot run.
    """

    strategy: str
    reason: str
    wire_bytes: int
    exchange: str
    fallback: bool = False

    @property
    def exact(self) -> bool:
        """Whether the sum is the float32 one in rank order, whatever the batch or run."""
        return self.exchange == "none" or self.exchange in _EXACT

    def __str__(self) -> str:
        traits = ["exact" if self.exact else "lossy" if self.exchange in _FP8 else "not exact"]
        if self.exchange not in (self.strategy, "none"):
            traits.insert(0, self.exchange)
        return (
            f"{self.strategy} ({', '.join(traits)}), "
            f"{self.wire_bytes:,} bytes sent by a rank: {self.reason}"
        )


class _Choice(NamedTuple):
    exchange: str
    reason: str
    fallback: bool = False


def choose(topology: Topology, request: Request) -> Plan:
    """The plan for `request` on `topology`."""
    exchange, reason, fallback = _choose(topology, request)
    sent = wire_bytes(exchange, topology.world, request)
    return Plan(_STRATEGY_OF.get(exchange, exchange), reason, sent, exchange, fallback)


def _choose(topology: Topology, request: Request) -> _Choice:
    if topology.world == 1:
        return _Choice("none", "a single rank has nothing to exchange")
    from_variable = request.strategy == "auto"
    name = request.default_strategy if from_variable else request.strategy
    if name == "auto":
        return _auto(topology, request)
    asked = f"JAX_CUSTOM_AR_STRATEGY={name}" if from_variable else f"strategy={name!r}"
    if name == "xla":
        return _Choice("psum", f"{asked} was given")
    if name == "deterministic":
        exchange, reason, _ = _deterministic(topology, request)
        return _Choice(exchange, f"{asked} was given, and {reason}")

    if obstacle := _no_kernels(topology) or (name == "multicast" and _no_multicast(topology)):
        exchange = "all_gather" if name in _EXACT else _auto(topology, request).exchange
        instead = _STRATEGY_OF.get(exchange, exchange)
        return _Choice(exchange, f"{asked} cannot run, so {instead} does: {obstacle}", True)
    if name == "multicast":
        exchange, reason, _ = _fastest(_MULTICAST, topology, request)
        stand_in = "; under vmap, unicast stores stand in for the switch" if request.vmap else ""
        return _Choice(exchange, f"{asked} was given, and {reason}{stand_in}")
    if name == "fp8_wire":
        choice = _fp8_variant(topology, request)
        if from_variable:
            return _fp8_if_it_gains(choice.exchange, asked, topology, request)
        return _Choice(choice.exchange, f"{asked} was given{choice.reason}")
    if request.shard_residual and name in _ONE_SHOTS:
        return _Choice("two_shot", f"{asked} gives way: a sharded residual needs two_shot")
    return _Choice(name, f"{asked} was given")


def _no_kernels(topology: Topology) -> str:
    """Why no exchange kernel can run on this group, or nothing."""
    if not topology.has_peers:
        return f"the group has no peer access ({topology.reason})"
    if topology.world > MAX_WORLD:
        return f"the kernels serve up to {MAX_WORLD} ranks, and the group has {topology.world}"
    return ""


def _no_multicast(topology: Topology) -> str:
    if topology.multicast:
        return ""
    return f"the group has no multicast ({topology.multicast_reason or topology.reason})"


def _tuned(exchanges: Sequence[str], topology: Topology, request: Request) -> list[str]:
    """Those of `exchanges` that suit the request and have been measured on this group."""
    table = _cost_model.measured(topology)
    return [e for e in _suitable(exchanges, request) if table is not None and e in table]


def _suitable(exchanges: Sequence[str], request: Request) -> list[str]:
    return [e for e in exchanges if not request.shard_residual or e in _WITH_SHARDED_RESIDUAL]


def _deterministic(topology: Topology, request: Request) -> _Choice:
    if obstacle := _no_kernels(topology):
        return _Choice("all_gather", obstacle)
    tuned = _tuned(_EXACT, topology, request)
    # A table with no kernel in it cannot show that all_gather beats them.
    has_kernel = any(exchange != "all_gather" for exchange in tuned)
    return _fastest(tuned if has_kernel else ("one_shot", "two_shot"), topology, request)


def _auto(topology: Topology, request: Request) -> _Choice:
    if request.vmap:
        exchange, reason, _ = _deterministic(topology, request)
        return _Choice(exchange, f"under vmap auto is deterministic, and {reason}")
    if obstacle := _no_kernels(topology):
        return _Choice("psum", obstacle)
    multicast = _MULTICAST if topology.multicast else ()
    tuned = _tuned((*_EXACT, *multicast, "psum"), topology, request)
    if set(tuned) - {"psum", "all_gather"}:
        return _fastest(tuned, topology, request)
    if topology.over_pcie:
        return _Choice(
            "psum",
            "over PCIe, auto uses the kernels only once `python -m jax_custom_ar tune` has "
            f"measured them ({topology.reason})",
        )
    return _fastest(("one_shot", "two_shot", "psum"), topology, request)


def _fp8_variant(topology: Topology, request: Request) -> _Choice:
    """The two-island variant spares the link between sockets, which only PCIe traffic crosses."""
    sizes = [len(island) for island in topology.islands]
    two_islands = len(sizes) == 2 and sizes[0] == sizes[1] >= 2
    if not (topology.over_pcie and two_islands) or request.shard_residual:
        return _Choice("fp8_wire", "")
    if len(_tuned(_FP8, topology, request)) == len(_FP8):
        exchange, reason, _ = _fastest(_FP8, topology, request)
        return _Choice(exchange, f", and {reason}")
    return _Choice(
        "fp8_wire_islands", ", and each of the two NUMA islands sums its own ranks first"
    )


def _fp8_if_it_gains(exchange: str, asked: str, topology: Topology, request: Request) -> _Choice:
    usual = _auto(topology, request)
    times, margin, source = _estimate((usual.exchange, exchange), topology, request)
    figures = f"{source}: {_listed(times)}"
    if times[exchange] * margin < times[usual.exchange]:
        return _Choice(exchange, f"{asked} was given, and this message gains by it ({figures})")
    return _Choice(
        usual.exchange, f"{asked} gains too little on this message ({figures}); {usual.reason}"
    )


def _fastest(exchanges: Sequence[str], topology: Topology, request: Request) -> _Choice:
    """The quickest of `exchanges`, where an exact one wins a close race and the first a tie."""
    suitable = _suitable(exchanges, request)
    if len(suitable) == 1:
        return _Choice(suitable[0], f"{suitable[0]} is the only candidate for this call")
    times, margin, source = _estimate(suitable, topology, request)
    best = min(times, key=lambda e: times[e] * (1 if e in _EXACT else margin))
    verdict = "is fastest" if times[best] == min(times.values()) else "is exact and nearly as fast"
    return _Choice(best, f"{best} {verdict} ({source}: {_listed(times)})")


def _estimate(
    exchanges: Sequence[str], topology: Topology, request: Request
) -> tuple[dict[str, float], float, str]:
    """µs for each exchange, the margin and the source. Measured and projected never mix."""
    table = _cost_model.measured(topology)
    if table is not None and all(exchange in table for exchange in exchanges):
        times = {exchange: table.time_us(exchange, request.nbytes) for exchange in exchanges}
        return times, _MEASURED_MARGIN, "from the tuning table"
    world, times = topology.world, {}
    for exchange in exchanges:
        # The even message that loads a link as much: few rows leave some owners idle.
        even = wire_bytes(exchange, world, request) / _cost_model.sent_per_byte(exchange, world)
        times[exchange] = _cost_model.predict_us(exchange, world, even, topology)
        if request.epilogue and exchange in ("psum", "all_gather"):
            times[exchange] += _cost_model.separate_epilogue_us(request.nbytes)
    return times, _MODEL_MARGIN, "projected"


def _listed(times: dict[str, float]) -> str:
    return ", ".join(f"{e} {times[e]:.1f} us" for e in sorted(times, key=times.__getitem__))


def wire_bytes(exchange: str, world: int, request: Request) -> int:
    """The payload that the busiest rank sends. Headers and flags are not counted."""
    rows, nbytes = request.rows, request.nbytes
    if exchange == "none":
        return 0
    if exchange in (*_ONE_SHOTS, "all_gather"):
        return (world - 1) * nbytes
    if exchange == "multicast_one_shot":
        return nbytes
    if exchange == "psum":
        return 2 * (world - 1) * nbytes // world

    scattered = request.row_bytes
    if exchange in _FP8:
        scattered = _words(request.columns, 16) + _words(request.columns, 512)
    gathered = _words(request.gathered_row_bytes, _WORD) if request.shard_residual else scattered
    owners = world // 2 if exchange == "fp8_wire_islands" else world
    most = -(-rows // owners)
    fewest = max(0, rows - (owners - 1) * most) if request.shard_residual else rows // owners
    if exchange == "multicast_two_shot" and not request.shard_residual:
        return nbytes + most * gathered
    # In an island an owner also sends its partial sum to its twin in the other.
    copies = {"fp8_wire_islands": owners, "multicast_two_shot": 1}.get(exchange, world - 1)
    return max((rows - own) * scattered + own * copies * gathered for own in (most, fewest))


def _words(count: int, per_word: int) -> int:
    """Bytes in the 16-byte words that hold `count` items, `per_word` to a word."""
    return -(-count // per_word) * _WORD
