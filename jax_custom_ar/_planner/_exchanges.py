"""One record for each way in which ranks exchange a message. ffi/host/exchanges.cc has its twin."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

# Of an exchange through owners: the one that sums, the one that sends the results, or both.
Halves = Literal["both", "scatter", "gather"]

_WORD = 16
# A byte a value and 16 bytes of scales for each 512, against two bytes a value.
_FP8_SHARE = (512 + 16) / 1024


def in_words(count: int, per_word: int = _WORD) -> int:
    """Bytes in the 16-byte words that hold `count` items, `per_word` to a word."""
    return -(-count // per_word) * _WORD


@dataclasses.dataclass(frozen=True, kw_only=True)
class Message:
    """What one rank contributes.

    Attributes:
      shard_residual: whether a row's owner runs the epilogue and sends finished outputs.
      gathered_row_bytes: norm, quant and scales of one row; read with `shard_residual` only.
      halves: with `shard_residual`. For either half alone, the rows are those of all ranks.
      epilogue: False for a plain all-reduce, where no second kernel follows `psum`.
      pipelines: False if its source or its quantiser rules the pipelined exchange out.
    """

    rows: int = 1
    columns: int = 1
    itemsize: int = 2
    shard_residual: bool = False
    gathered_row_bytes: int = 0
    halves: Halves = "both"
    epilogue: bool = True
    pipelines: bool = True

    @property
    def row_bytes(self) -> int:
        return in_words(self.columns * self.itemsize)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclasses.dataclass(frozen=True)
class Cost:
    """The quickest of the cost model's `curves`, with its latency `slower` times as long.

    `load` is the bytes on the busiest link for each byte of the message, if not those sent.
    """

    curves: tuple[str, ...]
    slower: float = 1.0
    load: Callable[[int], float] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange:
    """Everything that Python knows about an exchange.

    Attributes:
      id: its name in plans, stored programs and tuning tables.
      strategy: the `strategy=` that asks for it.
      bits: "exact" is the float32 sum in rank order, whatever the batch or the run.
      wire_bytes: the payload that the busiest of W ranks sends, without headers and flags.
      sent_per_byte: the same for each byte of a 16-bit message that divides evenly.
      needs: what a group must have. One that needs nothing is XLA's, and no kernel of ours.
      shards_residual: whether it serves `shard_residual=True`.
      untuned: whether `auto` may take it on the cost model's word, without a tuning table.
    """

    id: str
    strategy: str
    bits: Literal["exact", "not exact", "lossy"]
    wire_bytes: Callable[[int, Message], int]
    sent_per_byte: Callable[[int], float]
    cost: Cost
    needs: Literal["nothing", "peers", "multicast", "islands"] = "peers"
    shards_residual: bool = False
    untuned: bool = False

    @property
    def exact(self) -> bool:
        return self.bits == "exact"

    @property
    def ours(self) -> bool:
        return self.needs != "nothing"


def _to_every_peer(world: int, message: Message) -> int:
    if message.halves == "gather":
        return _through_owners(world, message)
    return (world - 1) * message.nbytes


def _through_owners(
    world: int,
    message: Message,
    fp8: bool = False,
    islands: int = 1,
    copies: int = 0,
    shares: bool = False,
) -> int:
    """A rank sends each row to its owner, and an owner sends `copies` of what it has finished."""
    rows, scattered = message.rows, message.row_bytes
    if fp8:
        scattered = in_words(message.columns) + in_words(message.columns, 512)
    gathered = in_words(message.gathered_row_bytes) if message.shard_residual else scattered
    scattered *= message.halves != "gather"
    gathered *= message.halves != "scatter"
    owners = world // islands
    most = -(-rows // owners)
    # Owners take turns, unless each has a share of consecutive rows.
    shares |= message.shard_residual
    fewest = max(0, rows - (owners - 1) * most) if shares else rows // owners
    # In an island an owner also sends its partial sum to its twin in the other.
    copies = copies or (owners - 1) + (islands - 1)
    return max((rows - own) * scattered + own * copies * gathered for own in (most, fewest))


def _through_the_switch(world: int, message: Message) -> int:
    if message.shard_residual:
        return _through_owners(world, message, copies=1)
    return message.nbytes + -(-message.rows // world) * message.row_bytes


def _round_a_ring(world: int, message: Message) -> int:
    if message.halves != "both":
        return _through_owners(world, message)
    return 2 * (world - 1) * message.nbytes // world


def _peers(world: int) -> float:
    return world - 1


def _there_and_back(world: int) -> float:
    return 2 * (world - 1) / world


def _there_and_back_in_fp8(world: int) -> float:
    return _there_and_back(world) * _FP8_SHARE


_XLA_COST = Cost(("psum_small", "psum_large"))

# Only one-shot, two-shot and psum have published timings. Each `slower` is an assumption.
_RECORDS = (
    Exchange(
        "one_shot", "one_shot", "exact", _to_every_peer, _peers, Cost(("one_shot",)), untuned=True
    ),
    Exchange(
        "one_shot_pull", "one_shot_pull", "exact", _to_every_peer, _peers, Cost(("one_shot",), 1.5)
    ),
    Exchange(
        "two_shot",
        "two_shot",
        "exact",
        _through_owners,
        _there_and_back,
        Cost(("two_shot",)),
        shards_residual=True,
        untuned=True,
    ),
    Exchange(
        "pipelined",
        "two_shot",
        "exact",
        partial(_through_owners, shares=True),
        _there_and_back,
        Cost(("two_shot",), 4.0),
        shards_residual=True,
    ),
    # Its owners add as the others' do, and the switch only copies their results.
    Exchange(
        "multicast_pipelined",
        "two_shot",
        "exact",
        partial(_through_owners, shares=True, copies=1),
        lambda world: 1,
        Cost(("two_shot",), 4.0, _there_and_back),
        needs="multicast",
        shards_residual=True,
    ),
    Exchange(
        "multicast_one_shot",
        "multicast",
        "not exact",
        lambda world, message: message.nbytes,
        lambda world: 1,
        # A multicast store is sent once, but each rank still receives every peer's rows.
        Cost(("one_shot",), load=_peers),
        needs="multicast",
    ),
    Exchange(
        "multicast_two_shot",
        "multicast",
        "not exact",
        _through_the_switch,
        lambda world: 1 + 1 / world,
        Cost(("two_shot",)),
        needs="multicast",
        shards_residual=True,
    ),
    Exchange(
        "fp8_wire",
        "fp8_wire",
        "lossy",
        partial(_through_owners, fp8=True),
        _there_and_back_in_fp8,
        Cost(("two_shot",), 1.5),
        shards_residual=True,
    ),
    Exchange(
        "fp8_wire_islands",
        "fp8_wire",
        "lossy",
        partial(_through_owners, fp8=True, islands=2),
        _there_and_back_in_fp8,
        Cost(("two_shot",), 2.0),
        needs="islands",
    ),
    Exchange(
        "psum",
        "xla",
        "not exact",
        _round_a_ring,
        _there_and_back,
        _XLA_COST,
        needs="nothing",
        shards_residual=True,
        untuned=True,
    ),
    # An all-gather and the ordered sum. No caller names it.
    Exchange(
        "all_gather",
        "all_gather",
        "exact",
        _to_every_peer,
        _peers,
        _XLA_COST,
        needs="nothing",
        shards_residual=True,
    ),
)
EXCHANGES = {exchange.id: exchange for exchange in _RECORDS}
PSUM, ALL_GATHER = EXCHANGES["psum"], EXCHANGES["all_gather"]
TWO_SHOT, PIPELINES = (
    EXCHANGES["two_shot"],
    (EXCHANGES["pipelined"], EXCHANGES["multicast_pipelined"]),
)
# What a single rank runs.
NONE = Exchange("none", "deterministic", "exact", lambda *_: 0, _peers, Cost(()), "nothing")

NAMED = tuple(exchange for exchange in _RECORDS if exchange is not ALL_GATHER)
STRATEGIES = ("auto", "deterministic", *dict.fromkeys(exchange.strategy for exchange in NAMED))


def by_id(exchange: str) -> Exchange:
    if exchange != NONE.id and exchange not in EXCHANGES:
        raise ValueError(f"exchange is {exchange!r}; use none or one of {', '.join(EXCHANGES)}")
    return EXCHANGES.get(exchange, NONE)


def variants(strategy: str) -> list[Exchange]:
    """The exchanges that a strategy stands for. "auto" and "deterministic" have none."""
    return [exchange for exchange in NAMED if exchange.strategy == strategy]


def has_no_owners(strategy: str) -> bool:
    """Whether the strategy names only exchanges in which every rank finishes every row."""
    named = variants(strategy)
    return bool(named) and not any(exchange.shards_residual for exchange in named)


def check_strategy(strategy: Any, shard_residual: bool = False) -> str:
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise ValueError(f"strategy is {strategy!r}; use one of {', '.join(STRATEGIES)}")
    if shard_residual and has_no_owners(strategy):
        raise ValueError(
            f"strategy is {strategy!r}, in which every rank finishes every row, but "
            "shard_residual=True gives each row one owner; use 'two_shot' or 'auto'"
        )
    return strategy
