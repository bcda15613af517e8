"""A benchmark's declaration."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.harness.placing import Placing, Site
from jax_custom_ar._measure import ratios
from jax_custom_ar._measure.results import Report
from jax_custom_ar._measure.timing import Case, Contender


class Target(NamedTuple):
    """The most that a contender's time over `baseline`'s should be: as a mean, and in any case."""

    baseline: str
    mean: float = math.inf
    worst: float = math.inf


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Cases, and the contenders that race on each.

    Attributes:
      about: a sentence for the manual and the terminal.
      baselines: the families of contenders that the others are held against.
      goal: its number among the speed goals of docs/benchmarking.md, if it has one.
      floor: a baseline that nothing can be faster than, unless the benchmark is wrong.
      foresee: gets the cases before any runs, to start compiling their kernels.
      figure: what the manual shows: the "ratios" over all cases or over each of the "patterns", or
        each case's "us" or "error".
    """

    about: str
    placing: Placing
    cases: Sequence[Case]
    contenders: Callable[[Case, Site], Mapping[str, Contender]]
    baselines: tuple[str, ...] = ()
    goal: int | None = None
    targets: tuple[Target, ...] = ()
    floor: str | None = None
    foresee: Callable[[Sequence[Case], Site], None] = lambda cases, site: None
    figure: str = "ratios"

    def verdicts(self, report: Report) -> Iterator[str]:
        """Whether each contender meets each target, over all patterns."""
        overall = {(s.contender, s.baseline): s for s in ratios.summaries(report.results)}
        for target in self.targets:
            found = [each for each in overall.values() if each.baseline == target.baseline]
            limits = zip(("mean", "worst"), target[1:], strict=True)
            wanted = ", ".join(f"{name} {limit:g}" for name, limit in limits if limit < math.inf)
            if not found:
                yield f"NOT TIMED: over {target.baseline} ({wanted})"
            for each in found:
                met = each.mean <= target.mean and each.worst.value <= target.worst
                yield (
                    f"{'met' if met else 'MISSED'}: {each.contender} over {each.baseline} is "
                    f"{each.mean:.3f}, at worst {each.worst.value:.3f} ({wanted})"
                )

    def impossible(self, report: Report) -> Iterator[str]:
        for ratio in ratios.ratios(report.results):
            if ratio.baseline.family == self.floor and ratio.value + ratio.spread < 1:
                ours = ratio.ours
                yield f"{ours.contender} on {ours.case}: it took {ratio} of {self.floor}"


def grid(
    patterns: Iterable[str], worlds: Iterable[int], rows: Iterable[int], columns: Iterable[int]
) -> list[Case]:
    return list(itertools.starmap(Case, itertools.product(patterns, worlds, rows, columns)))
