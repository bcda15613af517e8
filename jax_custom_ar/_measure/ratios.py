"""Contenders' times over their baselines', for each case and over many."""

import statistics
from collections.abc import Iterable, Sequence
from math import hypot
from typing import NamedTuple

from jax_custom_ar._measure.results import Result


class Ratio(NamedTuple):
    ours: Result
    baseline: Result

    @property
    def value(self) -> float:
        return self.ours.us / self.baseline.us

    @property
    def spread(self) -> float:
        """Of two times that vary independently."""
        return self.value * hypot(*(result.spread_us / result.us for result in self))

    def __str__(self) -> str:
        return f"{self.value:.2f}±{self.spread:.2f}"


class Summary(NamedTuple):
    """One family against one baseline's, on the cases of one pattern, or of "all"."""

    pattern: str
    contender: str
    baseline: str
    ratios: list[Ratio]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(ratio.value for ratio in self.ratios)

    @property
    def worst(self) -> Ratio:
        return max(self.ratios, key=lambda ratio: ratio.value)


def fastest(results: Iterable[Result]) -> list[Result]:
    """The best of each family on each case. A time that is lost in noise is no one's best."""
    best: dict[object, Result] = {}
    for result in results:
        key = result.case, result.family
        best[key] = min(best.get(key, result), result, key=lambda r: (r.us <= 0, r.us))
    return list(best.values())


def ratios(results: Iterable[Result]) -> list[Ratio]:
    timed = [result for result in fastest(results) if result.us > 0]
    baselines = [result for result in timed if result.baseline]
    return [
        Ratio(result, baseline)
        for result in timed
        for baseline in baselines
        if not result.baseline and result.case == baseline.case
    ]


def summaries(results: Sequence[Result]) -> list[Summary]:
    """For each pair of families, each pattern's, and then that of all if there are several."""
    pairs: dict[tuple[str, str], dict[str, list[Ratio]]] = {}
    for ratio in ratios(results):
        patterns = pairs.setdefault((ratio.ours.family, ratio.baseline.family), {})
        patterns.setdefault(ratio.ours.pattern, []).append(ratio)
    found = []
    for names, patterns in pairs.items():
        if len(patterns) > 1:
            patterns["all"] = [ratio for own in patterns.values() for ratio in own]
        found += [Summary(pattern, *names, own) for pattern, own in patterns.items()]
    return found
