"""The results of `bench`, and the versioned JSON file that holds them."""

import dataclasses
import os
import pathlib
from typing import Any, Self

import jax.numpy as jnp

from jax_custom_ar._base._json_files import FileFormat, field

_FILE = FileFormat(
    "jax_custom_ar.bench", 1, "the results in", "`python -m jax_custom_ar bench --json` writes them"
)


@dataclasses.dataclass(frozen=True)
class Result:
    """One contender on one shape. `Timing` describes the measured fields.

    Attributes:
      mode: what a rank was: "devices", "processes" or "vmap".
      link: the group's slowest link.
      shared_gpu: whether the ranks shared a GPU, so that no link was timed.
      contender: a strategy, or with `baseline` the name of one.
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
    def case(self) -> tuple[str, str, int, int, int]:
        return self.pattern, self.dtype, self.world, self.rows, self.columns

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

    def save(self, path: str | os.PathLike[str]) -> None:
        pathlib.Path(path).write_text(_FILE.dumps(1, **dataclasses.asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises ValueError, with the file's name and the cause, if it cannot be used."""
        return cls(*_FILE.load(path, _parse))


def _parse(document: Any) -> tuple[dict[str, Any], list[Result], list[str]]:
    machine, fields = field(document, "machine", dict), dataclasses.fields(Result)
    for name in ("card", "jax"):
        field(machine, name, str, "in machine, ")
    results = [
        Result(*(field(entry, f.name, f.type, f"in results[{index}], ") for f in fields))
        for index, entry in enumerate(field(document, "results", list))
    ]
    return machine, results, field(document, "failures", list)
