"""What the command line asks of every benchmark."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from jax_custom_ar._measure import timing
from jax_custom_ar._measure.timing import Case

_TINY_ROWS, _TINY_COLUMNS = 4, 1024


@dataclasses.dataclass(frozen=True)
class Options:
    """`python -m benchmarks --help` describes the fields."""

    rounds: int = timing.ROUNDS
    patterns: Sequence[str] | None = None
    worlds: Sequence[int] | None = None
    rows: Sequence[int] | None = None
    columns: Sequence[int] | None = None
    tiny: bool = False
    emulated: bool = False
    sweep: bool = False
    link: Sequence[float] = (2, 350)
    nccl: Path | None = None
    drivers: Path | None = None
    patience: float = 300

    def cases(self, declared: Sequence[Case]) -> list[Case]:
        """The declared cases of the chosen patterns, with any sizes that were given."""
        chosen = [case for case in declared if not self.patterns or case.pattern in self.patterns]
        if self.tiny:
            chosen = [Case(c.pattern, min(c.world, 2), _TINY_ROWS, _TINY_COLUMNS) for c in chosen]
        found = (
            Case(case.pattern, *sizes, case.dtype)
            for case in chosen
            for sizes in itertools.product(
                self.worlds if self.worlds and case.world > 1 else [case.world],
                self.rows or [case.rows],
                self.columns or [case.columns],
            )
        )
        return list(dict.fromkeys(found))
