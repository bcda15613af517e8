"""Which exchanges run on the side stream, and the projected times by which `fuse` arranges them.

All of it is tuned on Hopper, behind the simulated link.
"""

import dataclasses
import re
from collections.abc import Sequence

from jax_custom_ar._planner import _cost_model, _exchanges, _long_messages
from jax_custom_ar._planner._exchanges import PIPELINES, TWO_SHOT
from jax_custom_ar._planner._route import Place, Plan, route
from jax_custom_ar._planner._strategies import Request
from jax_custom_ar._planner._waves import Matmul

# The shares of the rows that parts may have. Short ones at the ends soon have work beside them.
SPLITS = ((1, 1), (1, 2, 1))
# Parts must be projected to save so much of the time of all that they cut.
LEAST_GAIN = 0.02
# The host launches each start, its finish and their matmuls, which no command buffer holds.
HOST_US = 110

_TUNED_CARDS = re.compile(r"H[128]00|^$")
# The multiprocessors that an exchange may get, and those that fill a link, with an epilogue or not.
_BUDGETS, _FILLING_BUDGETS = (8, 10, 12, 14, 16, 20, 24), {False: 16, True: 24}
# What each of them loads and stores beside matmuls, and its time for one operation on one element.
_MOVED_GB_PER_S, _OPERATION_NS = 72, 0.0055
_FILL_US = {False: 20, True: 38}  # a pipeline's first and last steps
_SHORTEST_US = 40  # Less than that is not worth leaving a command buffer for.
_HANDOVER_US = 8  # to the side stream and back
_PART_IN_TURN_US = 20  # what a part that runs in turn loses between starts
_LAUNCH_US = 4
_MEMORY_GB_PER_S = 4000
# The side channel has room for one row of every rank if those rows are at most this part of it all.
_WIDEST_ROW_SHARE = 320


@dataclasses.dataclass(frozen=True)
class Work:
    """A call, as far as its time depends on it.

    Attributes:
      nbytes: those of a rank's operands and results.
      operations: about how many its epilogue has for each element.
      sum_alone: its plain all-reduce, if the epilogue may run apart from that.
    """

    request: Request
    nbytes: int
    operations: int = 0
    sum_alone: Request | None = None


@dataclasses.dataclass(frozen=True)
class Way:
    """One plan of an exchange for the side stream.

    Attributes:
      us: how long it takes there.
      epilogue_us: if only the sum runs there, how long the rest takes afterwards.
    """

    plan: Plan
    us: float
    epilogue_us: float = 0

    def cost_us(self, beside: Sequence[Matmul]) -> float:
        """What it adds to these matmuls, which do without its multiprocessors."""
        slowed = sum(matmul.us(self.plan.multiprocessors) for matmul in beside)
        added = max(slowed, self.us) - sum(matmul.us() for matmul in beside)
        return added + self.epilogue_us + _HANDOVER_US


@dataclasses.dataclass(frozen=True)
class Aside:
    """The ways in which an exchange can run on the side stream.

    Attributes:
      usual: one that about fills the link.
      in_turn_us: how long the whole call takes with nothing beside it.
      forced: whether it is to run there even if that loses.
    """

    usual: Way
    others: tuple[Way, ...]
    in_turn_us: float
    forced: bool

    @property
    def part_in_turn_us(self) -> float:
        """If it is one part of a call, whose epilogue then runs apart."""
        return self.in_turn_us + self.usual.epilogue_us + _PART_IN_TURN_US

    def best(self, beside: Sequence[Matmul]) -> Way:
        """Beside long matmuls it can do with fewer multiprocessors, or keep its epilogue."""
        return min(self.usual, *self.others, key=lambda way: way.cost_us(beside))


def memory_us(nbytes: float) -> float:
    return nbytes / (_MEMORY_GB_PER_S * 1e3)


def _on_few(work: Work, place: Place, forced: bool, budget: int) -> Way | None:
    request = work.request
    topology = place.topology
    assert topology is not None
    plan = route(request, place)
    modelled = topology.tuning is None and topology.link in ("nvswitch", "nvlink")
    if plan.route == "collective" and request.named == "auto" and modelled:
        plan = route(dataclasses.replace(request, strategy=TWO_SHOT.strategy), place)
    budget = min(budget, place.multiprocessors or budget)
    exchange, room = _exchanges.by_id(plan.exchange), (topology.world, place.workspace_bytes)
    free = plan.exact and request.named in ("auto", "deterministic", TWO_SHOT.strategy)
    if (
        free
        and exchange not in PIPELINES
        and _long_messages.needs_a_pipeline(request, *room, budget)
    ):
        exchange = PIPELINES[0]
    fits = request.row_bytes * _WIDEST_ROW_SHARE * topology.world <= place.workspace_bytes
    if plan.route != "kernel" or not (exchange in PIPELINES or (forced and fits)):
        return None
    sent = exchange.wire_bytes(topology.world, request)
    own = request.rows * request.columns / (topology.world if request.shard_residual else 1)
    on_one_ns = (work.nbytes + 2 * sent) / _MOVED_GB_PER_S + own * work.operations * _OPERATION_NS
    working = min(budget, max(_long_messages.multiprocessors_with_room(request, *room), 1))
    working_us = _FILL_US[request.epilogue] + on_one_ns / working / 1e3
    plan = dataclasses.replace(
        plan,
        strategy=exchange.strategy,
        exchange=exchange.id,
        wire_bytes=sent,
        multiprocessors=budget,
    )
    return Way(plan, max(_cost_model.projected_us(exchange, request, topology), working_us))


def plan_aside(work: Work, place: Place, setting: str) -> Aside | None:
    """`setting` is JAX_CUSTOM_AR_OVERLAP's."""
    topology, forced = place.topology, setting == "on"
    if setting == "off" or topology is None:
        return None
    if not forced and (topology.link == "shared_gpu" or not _TUNED_CARDS.search(topology.card)):
        return None
    in_turn = route(work.request, place)
    if in_turn.route not in ("kernel", "collective"):
        return None

    def whole(budget: int) -> Way | None:
        return _on_few(work, place, forced, budget)

    def apart(budget: int) -> Way | None:
        alone = work.sum_alone
        way = _on_few(Work(alone, 2 * alone.nbytes), place, forced, budget) if alone else None
        return way and dataclasses.replace(way, epilogue_us=_LAUNCH_US + memory_us(work.nbytes))

    filling = _FILLING_BUDGETS
    usual = apart(filling[False]) if work.sum_alone else whole(filling[work.request.epilogue])
    if not usual or (usual.us < _SHORTEST_US and not forced):
        return None
    others = filter(None, (way(budget) for way in (apart, whole) for budget in _BUDGETS))
    in_turn_us = _cost_model.projected_us(
        _exchanges.by_id(in_turn.exchange), work.request, topology
    )
    return Aside(usual, tuple(others), in_turn_us, forced)
