"""Which exchanges run on the side stream, and the projected times by which `fuse` arranges them.

All of it is tuned on Hopper, behind the simulated link.
"""

import dataclasses
import re

from jax_custom_ar._planner import _cost_model, _exchanges, _long_messages
from jax_custom_ar._planner._exchanges import PIPELINES, TWO_SHOT
from jax_custom_ar._planner._route import Place, Plan, route
from jax_custom_ar._planner._strategies import Request

# The shares of the rows that parts may have. Short ones at the ends soon have work beside them.
SPLITS = ((1, 1), (1, 2, 1))
# Parts must be projected to save so much of the time of all that they cut.
LEAST_GAIN = 0.02
# The host launches each start, its finish and their matmuls, which no command buffer holds.
HOST_US = 110

_TUNED_CARDS = re.compile(r"H[128]00|^$")
_ALL_MULTIPROCESSORS = 132
# Without an epilogue and with one: its multiprocessors, and the GB/s that each of them stores.
_BUDGETS = {False: (16, 44), True: (24, 33)}
_SHORTEST_US = 40  # Less than that is not worth leaving a command buffer for.
_FILL_US = 15  # a pipeline's first and last steps
_HANDOVER_US = 8  # to the side stream and back
_LAUNCH_US = 4
_TFLOPS, _MEMORY_GB_PER_S = 900, 4000
_LAST_WAVE_US_A_DEPTH = 0.001  # what a matmul's tiles leave unused, on average
# The side channel has room for one row of every rank if those rows are at most this part of it all.
_WIDEST_ROW_SHARE = 320


@dataclasses.dataclass(frozen=True)
class Work:
    """A call, with the bytes of a rank's operands and results.

    Attributes:
      sum_alone: its plain all-reduce, if the epilogue may run apart from that.
    """

    request: Request
    sum_alone: Request | None
    read_bytes: int
    stored_bytes: int


@dataclasses.dataclass(frozen=True)
class Aside:
    """An exchange's plan for the side stream.

    Attributes:
      us: how long it takes there.
      in_turn_us: how long the whole call takes with nothing beside it.
      forced: whether it is to run there even if that loses.
      epilogue_us: if only the sum runs there, how long the rest takes afterwards.
    """

    plan: Plan
    us: float
    in_turn_us: float
    forced: bool
    epilogue_us: float = 0

    def cost_us(self, beside_us: float) -> float:
        """What it adds to matmuls of so many µs, which do without its multiprocessors."""
        slower = _ALL_MULTIPROCESSORS / (_ALL_MULTIPROCESSORS - self.plan.multiprocessors)
        return max(beside_us * slower, self.us) - beside_us + self.epilogue_us + _HANDOVER_US


def matmul_us(results: int, depth: int) -> float:
    return _LAUNCH_US + depth * (_LAST_WAVE_US_A_DEPTH + 2 * results / (_TFLOPS * 1e6))


def memory_us(nbytes: float) -> float:
    return nbytes / (_MEMORY_GB_PER_S * 1e3)


def _on_few(request: Request, stored: int, place: Place, forced: bool) -> tuple[Plan, float] | None:
    """The plan on few multiprocessors, and its µs."""
    topology = place.topology
    assert topology is not None
    plan, (budget, gb_per_s) = route(request, place), _BUDGETS[request.epilogue]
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
    storing_us = _FILL_US + (sent + stored) / (budget * gb_per_s * 1e3)
    plan = dataclasses.replace(
        plan,
        strategy=exchange.strategy,
        exchange=exchange.id,
        wire_bytes=sent,
        multiprocessors=budget,
    )
    return plan, max(_cost_model.projected_us(exchange, request, topology), storing_us)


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
    # An epilogue on every row would need several times the multiprocessors.
    alone, epilogue_us = work.sum_alone, _LAUNCH_US + memory_us(work.read_bytes + work.stored_bytes)
    found = _on_few(
        alone or work.request, alone.nbytes if alone else work.stored_bytes, place, forced
    )
    if not found or (found[1] < _SHORTEST_US and not forced):
        return None
    in_turn_us = _cost_model.projected_us(
        _exchanges.by_id(in_turn.exchange), work.request, topology
    )
    return Aside(*found, in_turn_us, forced, epilogue_us if alone else 0)
