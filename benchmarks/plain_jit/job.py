"""What the command asks of its ranks, and what they answer."""

import dataclasses
import importlib
from typing import Any

import numpy as np

from benchmarks.decode_step import LLAMA_3_8B, TINY
from examples.blocks import Config

DECODE, PREFILL, GRADIENT = WORKS = ("decode", "prefill", "gradient")
XLA, FUSE, BY_HAND = FORMS = ("xla", "fuse", "by hand")
# The tests' launcher has no annotations, and mypy would follow an import statement into it.
launcher: Any = importlib.import_module("tests.launch")


@dataclasses.dataclass(frozen=True)
class Job:
    """The work of one set of processes. Rank 0 appends its answers to `log`, as lines of JSON."""

    works: list[str]
    rows: list[int]
    tokens: list[int]
    strategy: str
    layers: int
    context: int
    steps: int
    rounds: int
    axes: str
    tiny: bool
    emulated: bool
    threads: int
    timeout: int
    log: str = ""

    @property
    def sizes(self) -> list[tuple[str, int]]:
        """Each kind of step, with each of its numbers of rows."""
        return [(w, m) for w in self.works for m in (self.rows if w == DECODE else self.tokens)]

    @property
    def config(self) -> Config:
        return dataclasses.replace(TINY if self.tiny else LLAMA_3_8B, layers=self.layers)


@dataclasses.dataclass(frozen=True)
class Case:
    """The outcome at one size. Each dictionary has an entry for each of `FORMS`.

    Attributes:
      samples: microseconds a step, for each round.
      collectives: how many of each kind the compiled step has.
      errors: the relative distance from XLA's logits, or from its gradient of the embedding.
      queuing: the largest share of a sample that a form's host spent on queuing it. Well below 1,
        the device set the pace.
      problems: why the times are not to be trusted, on any rank.
    """

    work: str
    world: int
    rows: int
    samples: dict[str, list[float]]
    collectives: dict[str, dict[str, int]]
    errors: dict[str, float]
    queuing: float
    problems: list[str]

    def median(self, form: str) -> float:
        return float(np.median(self.samples[form]))

    def spread(self, form: str) -> float:
        low, high = np.percentile(self.samples[form], (25, 75))
        return float(high - low)

    def ratio(self, against: str) -> float:
        return self.median(FUSE) / self.median(against)
