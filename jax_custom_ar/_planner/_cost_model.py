"""Projected time of an exchange: a latency, plus the bytes one rank sends over a bandwidth.

FITTED comes from published timings of other libraries' plain all-reduce on NVSwitch nodes
(ai-dynamo/aiconfigurator at 095f58a), by benchmarks/fit_cost_model.py. docs/strategies.md gives
its error. Every other constant here is an assumption that nothing was fitted to.
"""

import math
import re
from typing import NamedTuple

from jax_custom_ar._planner import _exchanges
from jax_custom_ar._planner._exchanges import Exchange, Message
from jax_custom_ar._planner._topology import Topology
from jax_custom_ar._planner._tuning import GroupTimings


class Line(NamedTuple):
    latency_us: float
    gb_per_s: float

    def us(self, sent: float) -> float:
        return self.latency_us + sent / (self.gb_per_s * 1e3)


# By family and curve, then by number of ranks.
FITTED: dict[tuple[str, str], dict[int, Line]] = {
    ("blackwell", "one_shot"): {2: Line(4.04, 521), 4: Line(4.54, 573), 8: Line(4.89, 576)},
    ("blackwell", "psum_large"): {2: Line(24.67, 550), 4: Line(60.35, 714), 8: Line(56.21, 674)},
    ("blackwell", "psum_small"): {2: Line(10.34, 204), 4: Line(15.63, 326), 8: Line(26.12, 355)},
    ("blackwell", "two_shot"): {4: Line(7.62, 535), 8: Line(10.69, 580)},
    ("hopper", "one_shot"): {2: Line(2.52, 307), 4: Line(2.71, 307), 8: Line(3.2, 326)},
    ("hopper", "psum_large"): {2: Line(20.95, 303), 4: Line(25.53, 345), 8: Line(50.72, 447)},
    ("hopper", "psum_small"): {2: Line(6.56, 136), 4: Line(10.14, 195), 8: Line(16.9, 202)},
    ("hopper", "two_shot"): {4: Line(5.75, 326), 8: Line(8.26, 356)},
}

# Assumed: PCIe 4.0 x16, for any number of ranks.
_PCIE = {
    "one_shot": Line(8.0, 20),
    "two_shot": Line(16.0, 20),
    "psum_small": Line(20.0, 20),
    "psum_large": Line(20.0, 20),
}
# Assumed: one more launch, and the sum's trip to device memory and back.
_SEPARATE_EPILOGUE = Line(2.0, 3000)


def measured(topology: Topology) -> GroupTimings | None:
    """The tuning table's timings of this group."""
    tuning = topology.tuning
    return None if tuning is None else tuning.find(topology.card, topology.world, topology.link)


def predict_us(exchange: str, world: int, nbytes: float, topology: Topology) -> float:
    """Projected µs to all-reduce `nbytes` a rank among `world` ranks, on `topology`'s links.

    This is the model alone: it reads no tuning table, and "psum" has no epilogue in it.
    """
    record = _exchanges.by_id(exchange)
    if world < 1 or nbytes < 0:
        raise ValueError(f"world is {world} and nbytes is {nbytes}; use at least 1 and at least 0")
    if record is _exchanges.NONE or world == 1:
        return 0.0
    cost = record.cost
    sent = (cost.load or record.sent_per_byte)(world) * nbytes
    lines = (_line(curve, world, topology) for curve in cost.curves)
    return min(Line(line.latency_us * cost.slower, line.gb_per_s).us(sent) for line in lines)


def separate_epilogue_us(nbytes: float) -> float:
    """What the epilogue costs in a kernel of its own, over running it inside the exchange."""
    return _SEPARATE_EPILOGUE.us(2 * nbytes)


def projected_us(exchange: Exchange, message: Message, topology: Topology) -> float:
    """For a whole call, in which one of XLA's exchanges is followed by the epilogue."""
    world = topology.world
    # The even message that loads a link as much: few rows leave some owners idle.
    even = exchange.wire_bytes(world, message) / exchange.sent_per_byte(world)
    finished = message.nbytes / (world if message.shard_residual else 1)
    apart = separate_epilogue_us(finished) if message.epilogue and not exchange.ours else 0.0
    return predict_us(exchange.id, world, even, topology) + apart


def _line(curve: str, world: int, topology: Topology) -> Line:
    if topology.over_pcie or not topology.has_peers:
        return _PCIE[curve]
    family = "blackwell" if re.search(r"\bG?B[123]00", topology.card) else "hopper"
    lines = FITTED[family, curve]
    if curve == "two_shot":
        # The published kernels meet at barriers. Ours is one-shot's wait twice, and nothing more.
        once = FITTED[family, "one_shot"]
        # Nothing is published for two ranks, where it sends one-shot's bytes.
        lines = {2: Line(lines[4].latency_us, once[2].gb_per_s), **lines}
        lines = {
            ranks: Line(min(line.latency_us, 2 * once[ranks].latency_us), line.gb_per_s)
            for ranks, line in lines.items()
        }
    if world in lines:
        return lines[world]
    low, high = (lines[2], lines[4]) if world < 4 else (lines[4], lines[8])
    step = math.log2(world / (2 if world < 4 else 4))
    # Past eight ranks the latency keeps growing with each doubling, and the bandwidth stays.
    latency = low.latency_us + (high.latency_us - low.latency_us) * step
    return Line(
        max(latency, high.latency_us) if world > 8 else latency,
        low.gb_per_s + (high.gb_per_s - low.gb_per_s) * min(step, 1),
    )
