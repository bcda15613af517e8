"""How a group's GPUs are joined. Pure, so ranks that hold the same facts agree on it."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self, get_args

from jax_custom_ar._nvml import GpuFacts

if TYPE_CHECKING:
    from jax_custom_ar._tuning import Tuning

Link = Literal["nvswitch", "nvlink", "pcie", "shared_gpu", "none", "unknown"]
LINKS: tuple[Link, ...] = get_args(Link)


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
    tuning: "Tuning | None" = None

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
            if not hasattr(self.tuning, "check_matches"):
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


def discover(gpus: Sequence[GpuFacts]) -> Topology:
    """The topology of a group whose rank i runs on `gpus[i]`."""
    if not gpus:
        raise ValueError("gpus is empty; pass one GpuFacts for each rank")
    link, reason = _group_link(gpus)
    # One rank whose NUMA node is unknown would otherwise become an island of its own.
    numa_known = all(gpu.numa_node is not None for gpu in gpus)
    islands: dict[tuple[str, int | None], list[int]] = {}
    for rank, gpu in enumerate(gpus):
        islands.setdefault((gpu.host, gpu.numa_node if numa_known else None), []).append(rank)
    return Topology(
        world=len(gpus),
        link=link,
        reason=reason,
        spans_nodes=link != "shared_gpu" and len({gpu.host for gpu in gpus}) > 1,
        islands=tuple(map(tuple, islands.values())),
        card=" + ".join(sorted({gpu.name for gpu in gpus})),
    )


def _pair_link(a: GpuFacts, b: GpuFacts) -> Link:
    if a.uuid == b.uuid:
        return "shared_gpu"
    if a.mig or b.mig:
        return "none"
    if a.host != b.host:
        return "nvswitch" if a.clique is not None and a.clique == b.clique else "none"
    if b.uuid in a.blocked or a.uuid in b.blocked:
        return "none"
    if a.nvswitch and b.nvswitch:
        return "nvswitch"
    if b.uuid in a.nvlink_peers and a.uuid in b.nvlink_peers:
        return "nvlink"
    return "pcie" if b.uuid in a.peers and a.uuid in b.peers else "unknown"


def _group_link(gpus: Sequence[GpuFacts]) -> tuple[Link, str]:
    """The worst link between two ranks, and a reason that names such a pair."""
    example: dict[Link, tuple[int, int]] = {}
    for i, j in itertools.combinations(range(len(gpus)), 2):
        example.setdefault(_pair_link(gpus[i], gpus[j]), (i, j))
    if "none" in example:
        return "none", _why_no_peers(gpus, *example["none"])
    if "unknown" in example:
        i, j = example["unknown"]
        notes = _notes(gpus[i], gpus[j]) or ": NVML does not show one GPU from the other"
        return "unknown", f"the link between ranks {i} and {j} is unknown{notes}"
    if "pcie" in example:
        i, j = example["pcie"]
        if "nvlink" in example or "nvswitch" in example:
            return "pcie", f"NVLink joins only some pairs: ranks {i} and {j} meet over PCIe"
        return "pcie", "every pair of GPUs has peer access over PCIe"
    if "nvlink" in example:
        return "nvlink", "NVLink joins every pair of GPUs"
    if "nvswitch" in example:
        nodes = len({gpu.host for gpu in gpus})
        if nodes > 1:
            return "nvswitch", f"one NVLink fabric joins the {nodes} nodes"
        return "nvswitch", "NVSwitch joins every pair of GPUs"
    return "shared_gpu", "all ranks run on one " + ("MIG instance" if gpus[0].mig else "GPU")


def _why_no_peers(gpus: Sequence[GpuFacts], i: int, j: int) -> str:
    a, b = gpus[i], gpus[j]
    if a.mig or b.mig:
        return f"rank {i if a.mig else j} runs on a MIG instance, which has no peer access"
    if a.host != b.host:
        return (
            f"ranks {i} and {j} are on different nodes ({a.host}, {b.host}) "
            f"and share no NVLink fabric clique{_notes(a, b)}"
        )
    return f"NVML reports no peer access between ranks {i} and {j}"


def _notes(*gpus: GpuFacts) -> str:
    notes = dict.fromkeys(note for gpu in gpus for note in gpu.notes)
    return ": " + "; ".join(notes) if notes else ""


def link_matrix(gpus: Sequence[GpuFacts]) -> str:
    """A table of the link between each pair of ranks, then each rank's GPU and NVML's notes."""
    ranks = range(len(gpus))
    table = [["rank", *map(str, ranks)]]
    for i in ranks:
        table.append([str(i), *("-" if i == j else _pair_link(gpus[i], gpus[j]) for j in ranks)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines.append("")
    for rank, gpu in enumerate(gpus):
        parts = [f"{gpu.name} on {gpu.host}", gpu.uuid]
        if gpu.mig:
            parts.append("MIG instance")
        if gpu.numa_node is not None:
            parts.append(f"NUMA node {gpu.numa_node}")
        if gpu.clique is not None:
            parts.append(f"fabric clique {gpu.clique}")
        lines.append(f"rank {rank}: {', '.join(parts)}")
        lines.extend(f"  {note}" for note in gpu.notes)
    return "\n".join(lines)
