"""The results of a benchmark, and the versioned JSON file that holds them."""

import dataclasses
import os
import pathlib
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from jax_custom_ar._base._json_files import FileFormat, field
from jax_custom_ar._measure.timing import Case, Outcome

DTYPES = ("bfloat16", "float16", "float32")
_FILE = FileFormat(
    "jax_custom_ar.bench", 1, "the results in", "`python -m jax_custom_ar bench --json` writes them"
)


def family_of(contender: str) -> str:
    return contender.partition(":")[0]


class Setting(NamedTuple):
    """How ranks ran.

    Attributes:
      mode: what a rank was: "devices", "processes", "vmap", "streams", "mirrored" for one rank
        whose peers were simulated, or "none".
      link: the group's slowest link.
      shared_gpu: whether the ranks shared a GPU, so that no link was timed.
    """

    mode: str
    link: str
    shared_gpu: bool


@dataclasses.dataclass(frozen=True)
class Result:
    """One contender on one case. `Case`, `Setting` and `Timing` describe the other fields.

    Attributes:
      contender: its name. Several of one family are called "family: setting".
      baseline: whether the others are held against it.
    """

    pattern: str
    dtype: str
    world: int
    rows: int
    columns: int
    mode: str
    link: str
    shared_gpu: bool
    contender: str
    baseline: bool
    exchange: str | None
    us: float
    spread_us: float
    clock: str
    error: float

    @property
    def case(self) -> Case:
        return Case(self.pattern, self.world, self.rows, self.columns, self.dtype)

    @property
    def family(self) -> str:
        return family_of(self.contender)

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * jnp.dtype(self.dtype).itemsize

    @property
    def bus_gb_per_s(self) -> float:
        """As nccl-tests defines it: what a ring would put on each link, over the time."""
        return 2 * (self.world - 1) / self.world * self.nbytes / self.us / 1e3


@dataclasses.dataclass(frozen=True)
class Report:
    """A run: what it ran on, its results, and a line for each contender that failed."""

    machine: dict[str, Any]
    results: list[Result]
    failures: list[str]

    def add(self, outcome: Outcome, setting: Setting, baselines: Collection[str]) -> None:
        """`baselines` are families."""
        case = outcome.race.case
        for name, timing in outcome.timings.items():
            fields = case._asdict() | setting._asdict() | vars(timing)
            baseline = family_of(name) in baselines
            self.results.append(Result(contender=name, baseline=baseline, **fields))
        self.failures.extend(f"{name} on {case}: {why}" for name, why in outcome.failures.items())

    def save(self, path: str | os.PathLike[str]) -> None:
        pathlib.Path(path).write_text(_FILE.dumps(1, **dataclasses.asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises ValueError, with the file's name and the cause, if it cannot be used."""
        return _FILE.load(path, cls.parse)

    @classmethod
    def parse(cls, document: Any) -> Self:
        machine = field(document, "machine", dict)
        for name in ("card", "jax"):
            field(machine, name, str, "in machine, ")
        entries = enumerate(field(document, "results", list))
        results = [_result(entry, f"in results[{index}], ") for index, entry in entries]
        return cls(machine, results, field(document, "failures", list))


def _result(entry: Any, where: str) -> Result:
    result = Result(*(field(entry, f.name, f.type, where) for f in dataclasses.fields(Result)))
    if result.dtype not in DTYPES:
        raise ValueError(f'{where}"dtype" is {result.dtype!r}, but must be one of {DTYPES}')
    for name in ("world", "rows", "columns"):
        if not 0 < getattr(result, name) < 2**63:
            raise ValueError(f'{where}"{name}" is {getattr(result, name)}, but must be a count')
    # A time is a difference, which noise can make negative. A spread never is.
    for name, least in (("us", -1e30), ("spread_us", 0)):
        if not least <= getattr(result, name) < 1e30:
            raise ValueError(f'{where}"{name}" is {getattr(result, name)}, which no clock gave')
    return result
