"""How a group's GPUs are joined."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Self

from jax_custom_ar._planner._links import LINKS, Link
from jax_custom_ar._planner._tuning import Tuning


@dataclasses.dataclass(frozen=True)
class Topology:
    """A group of ranks and its links. `connect` finds it; `Topology(8, "nvswitch")` declares one.

    Attributes:
      world: the number of ranks.
      link: the slowest link between two ranks. "shared_gpu" is all ranks on one GPU, "none" is no
        peer access, and "unknown" is planned as "pcie".
      reason: how `link` was arrived at.
      spans_nodes: whether the ranks are on several nodes.
      islands: the ranks of each NUMA node. By default all are in one.
      multicast: whether NVSwitch multicast works in this group.
      multicast_reason: why it does not, or how that is known.
      card: the GPU's name, as CUDA gives it.
      tuning: measured timings, which replace the cost model.
    """

    world: int
    link: Link = "unknown"
    reason: str = "the topology was declared"
    spans_nodes: bool = False
    islands: tuple[tuple[int, ...], ...] = ()
    multicast: bool = False
    multicast_reason: str = ""
    card: str = ""
    tuning: Tuning | None = None

    def __post_init__(self) -> None:
        if isinstance(self.world, bool) or not hasattr(self.world, "__index__"):
            raise TypeError(f"world is {self.world!r}; pass the number of ranks as an integer")
        object.__setattr__(self, "world", operator.index(self.world))
        if self.world < 1:
            raise ValueError(f"world is {self.world}; a group has at least one rank")
        if self.link not in LINKS:
            raise ValueError(f"link is {self.link!r}; use one of {', '.join(LINKS)}")
        for names, kind in (
            (("spans_nodes", "multicast"), bool),
            (("reason", "multicast_reason", "card"), str),
        ):
            for name in names:
                if not isinstance(getattr(self, name), kind):
                    raise TypeError(f"{name} is {getattr(self, name)!r}; pass a {kind.__name__}")
        if self.spans_nodes and self.link not in ("nvswitch", "none"):
            raise ValueError(
                f"spans_nodes is set with link {self.link!r}; between nodes the link is "
                "'nvswitch' (an NVLink fabric) or 'none'"
            )
        if self.multicast and self.link == "none":
            raise ValueError("multicast is set with link 'none'; multicast needs peer access")
        object.__setattr__(self, "islands", _islands(self.islands, self.world))
        if self.tuning is not None:
            if not isinstance(self.tuning, Tuning):
                raise TypeError(f"tuning is {self.tuning!r}; pass Tuning.load(path) or None")
            self.tuning.check_matches(self.card, self.world, self.link)

    @property
    def has_peers(self) -> bool:
        """Whether ranks can, or may be able to, map one another's memory."""
        return self.link != "none"

    @property
    def over_pcie(self) -> bool:
        """Whether plans assume PCIe."""
        return self.link in ("pcie", "unknown")

    def without_peers(self, reason: str) -> Self:
        """This group after peer access has failed. Timings of its kernels no longer apply."""
        return dataclasses.replace(
            self, link="none", reason=reason, multicast=False, multicast_reason=reason, tuning=None
        )


def _islands(given: Sequence[Sequence[int]], world: int) -> tuple[tuple[int, ...], ...]:
    """`given` in one spelling, so that equal topologies hash alike."""
    problem = f"islands is {given!r}; put each rank from 0 to {world - 1} in exactly one tuple"
    try:
        islands = sorted(tuple(sorted(map(operator.index, island))) for island in given)
    except TypeError:
        raise TypeError(problem) from None
    islands = islands or [tuple(range(world))]
    if not all(islands) or sorted(itertools.chain(*islands)) != list(range(world)):
        raise ValueError(problem)
    return tuple(islands)
