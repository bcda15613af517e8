"""What a report holds, and its printed form."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from jax_custom_ar._base import _text
from jax_custom_ar._base._axes import Axes

_HEADER = ("collective", "axis", "result", "bytes", "runs", "pass", "line")


@dataclasses.dataclass(frozen=True)
class Site:
    """One collective. In a loop it stands for every iteration. A figure that is None is not known.

    Attributes:
      source: its file, line and function, in the user's code if it has a line there.
      operand: the type of its result.
      steps: what the call does, such as ("psum", "residual", "norm"); empty if it was not fused.
      reason: why it was not fused, or else why any part of its chain was left as it was.
      exchanged_by: "ours" for a call of this library, with a norm or without, and "xla" otherwise.
      before_norm: whether a norm, or nearly one, was seen to follow it.
      matmuls: how many matmuls run inside the call: the one that is summed, and those that follow.
      kind: XLA's name for it, such as "all-gather".
      axes: the mesh axes that it is over.
      ranks: the devices in a group.
      nbytes: those of a device's array, before it is scattered or after it is gathered.
      count: how often it runs in a call, with one pass through whatever it is `within`.
      within: "a loop of unknown length", "a branch", both, or nothing.
      backward: whether it runs in a backward pass.
      recomputed: whether it is a checkpoint's forward work there.
      exchange: that of our kernel, such as "one_shot".
      projected_saving_us: of `count` runs, over XLA's collective and a separate norm.
    """

    source: str
    operand: str
    steps: tuple[str, ...] = ()
    reason: str = ""
    exchanged_by: Literal["ours", "xla"] = "xla"
    before_norm: bool = False
    matmuls: int = 0
    kind: str = "all-reduce"
    axes: Axes = ()
    ranks: int | None = None
    nbytes: int | None = None
    count: int | None = None
    within: str = ""
    backward: bool | None = None
    recomputed: bool | None = None
    exchange: str = ""
    projected_saving_us: float | None = None

    @property
    def runs(self) -> int | None:
        """How often it runs in a call, or None if that depends on the data."""
        return None if self.within else self.count

    def __str__(self) -> str:
        return f"{self.source}, {self.operand}: {_outcome(self)}"


@dataclasses.dataclass(frozen=True)
class Hidden:
    """An exchange that runs beside matmuls on GPUs. In a loop it stands for every iteration.

    Attributes:
      source: its file, line and function.
      operand: the type of what a rank gives to it.
      parts: into how many its rows are cut.
      behind: the sources of the matmuls.
      projected_saving_us: of one run, over the same call in turn.
    """

    source: str
    operand: str
    parts: int
    behind: tuple[str, ...]
    projected_saving_us: float


@dataclasses.dataclass(frozen=True)
class Report:
    """What a call exchanges, and who does it.

    Attributes:
      fused: the sums that became fused calls.
      missed: the other sums.
      note: what could not be checked.
      collectives: all those of the compiled program. Sums that share a call are one of them.
      assumptions: what the figures rest on, in sentences.
      hidden: the exchanges that run beside matmuls. The other fields have each whole and in turn.
    """

    fused: tuple[Site, ...]
    missed: tuple[Site, ...]
    note: str = ""
    collectives: tuple[Site, ...] = ()
    assumptions: tuple[str, ...] = ()
    hidden: tuple[Hidden, ...] = ()

    @property
    def share_ours(self) -> float | None:
        """The part of the collectives' bytes that our kernels exchange, if there are any bytes."""
        total = _bytes(self.collectives)
        return _bytes(_ours(self.collectives)) / total if total else None

    @property
    def projected_saving_us(self) -> float | None:
        """In one call. None if it was not compiled, or the cost model lacks one of our calls."""
        savings = [site.projected_saving_us for site in self.collectives]
        return None if self.note or None in savings else sum(filter(None, savings), 0.0)

    def __str__(self) -> str:
        sums = (*self.fused, *self.missed)
        title = f"{len(self.fused)} of {len(sums)} sums fused"
        # A sum may be under vmap, or unused, or the program may not have been compiled.
        absent = [site for site in sums if not site.count and site.nbytes is None]
        ending = (
            [*self.assumptions, self.note] if self.note else [*self.assumptions, *_totals(self)]
        )
        parts = [title], [*_table([*self.collectives, *absent])], [*_hidden(self.hidden)], ending
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _ours(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site.exchanged_by == "ours"]


def _bytes(sites: Iterable[Site]) -> int:
    return sum((site.nbytes or 0) * (site.count or 0) for site in sites)


def _outcome(site: Site) -> str:
    alone = site.exchanged_by == "ours" and not site.steps and site.kind == "all-reduce"
    inside = f"{site.matmuls} matmuls run inside the call" * bool(site.matmuls)
    parts = " -> ".join(site.steps), "all_reduce alone" * alone, inside, site.reason
    return "; ".join(filter(None, parts))


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{round(nbytes / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _short(source: str) -> str:
    return source.removeprefix(os.path.join(os.getcwd(), ""))


def _hidden(each: Sequence[Hidden]) -> Iterator[str]:
    yield from ["Hidden behind matmuls, on GPUs:"] * bool(each)
    for own, count in collections.Counter(each).items():
        parts = f" in {own.parts} parts" * (own.parts > 1)
        times = f"{count} x " * (count > 1)
        saving = (
            f"{'-' * (own.projected_saving_us < 0)}{_text.duration(abs(own.projected_saving_us))}"
        )
        yield f"  {times}{own.operand}{parts} at {_short(own.source)}, projected to save {saving}"
        yield from (f"    behind {_short(source)}" for source in own.behind)


def _row(site: Site, alike: Sequence[Site]) -> list[str]:
    """One line for all of `alike`, which differ from `site` only in how often they run."""
    axes = ",".join(map(str, site.axes)) or "?"
    in_pairs = site.kind in ("collective-permute", "send")
    runs = "?" if site.count is None else f"{sum(own.count or 0 for own in alike):,}"
    runs += f" in {site.within}" * bool(site.within)
    direction = {None: "?", False: "forward", True: "backward"}[site.backward]
    line = _short(site.source) or "none; XLA added it"
    return [
        site.kind,
        axes if in_pairs or not site.ranks else f"{axes}={site.ranks}",
        site.operand,
        "?" if site.nbytes is None else _size(site.nbytes),
        runs,
        "recomputed" if site.recomputed else direction,
        line,
    ]


def _table(sites: Sequence[Site]) -> Iterator[str]:
    """Rows under a heading for each outcome: ours first, and then those with the most bytes."""
    outcomes: dict[str, dict[Site, list[Site]]] = collections.defaultdict(dict)
    for site in sites:
        who = "XLA" if site.exchanged_by == "xla" else f"ours by {site.exchange}"
        heading = f"{who.removesuffix(' by ')}: {_outcome(site)}".removesuffix(": ")
        count = None if site.count is None else 0
        key = dataclasses.replace(site, count=count, projected_saving_us=None)
        outcomes[heading].setdefault(key, []).append(site)

    def order(heading: str) -> tuple[bool, int]:
        return heading.startswith("XLA"), -sum(map(_bytes, outcomes[heading].values()))

    rows = {
        heading: [_row(*row) for row in sorted(outcomes[heading].items(), key=_by_bytes)]
        for heading in sorted(outcomes, key=order)
    }
    if not rows:
        return
    every = [row for own in rows.values() for row in own]
    lines = iter(_text.table(_HEADER, every, left=len(_HEADER)).splitlines())
    yield f"  {next(lines)}"
    for heading, own in rows.items():
        yield heading
        yield from (f"  {next(lines)}" for _ in own)


def _by_bytes(row: tuple[Site, list[Site]]) -> int:
    return -_bytes(row[1])


def _totals(report: Report) -> Iterator[str]:
    if report.share_ours is None:
        yield "The compiled program exchanges nothing between devices."
        return
    ours, total = _ours(report.collectives), _bytes(report.collectives)
    sizes = f"{_size(_bytes(ours))} of {_size(total)}"
    yield f"Ours: {report.share_ours:.1%} of the bytes, {sizes} a call."
    if (saving := report.projected_saving_us) is None:
        count = sum(site.projected_saving_us is None for site in ours)
        yield (
            f"Projected saving: unknown, since the cost model lacks the link or the exchange of "
            f"{count} of our {len(ours)} collectives."
        )
    else:
        loss = ", which is a loss" * (saving < 0)
        yield f"Projected saving: {'-' * (saving < 0)}{_text.duration(abs(saving))} a call{loss}."
