"""The results of `bench`, and the versioned JSON file that holds them."""

import dataclasses
import json
import os
import pathlib
from typing import Any, Self

import jax.numpy as jnp

FORMAT = "jax_custom_ar.bench"
VERSION = 1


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
        document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        pathlib.Path(path).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Raises ValueError, with the file's name and the cause, if it cannot be used."""
        try:
            return cls(*_parse(json.loads(pathlib.Path(path).read_bytes())))
        except OSError as error:
            cause = f"it cannot be read ({error.strerror})"
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            cause = f"it is not valid JSON ({error})"
        except ValueError as error:
            cause = str(error)
        raise ValueError(f"cannot use the results in {os.fspath(path)}: {cause}")


def _field(entry: Any, name: str, kind: Any, where: str = "") -> Any:
    if not isinstance(entry, dict) or name not in entry:
        raise ValueError(f'{where}"{name}" is missing')
    if not isinstance(entry[name], int | float if kind is float else kind):
        raise ValueError(f'{where}"{name}" is {entry[name]!r}, which has the wrong type')
    return entry[name]


def _parse(document: Any) -> tuple[dict[str, Any], list[Result], list[str]]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is another kind of file, without "format": "{FORMAT}"')
    if (version := _field(document, "version", int)) != VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {VERSION}")
    machine, fields = _field(document, "machine", dict), dataclasses.fields(Result)
    for name in ("card", "jax"):
        _field(machine, name, str, "in machine, ")
    results = [
        Result(*(_field(entry, f.name, f.type, f"in results[{index}], ") for f in fields))
        for index, entry in enumerate(_field(document, "results", list))
    ]
    return machine, results, _field(document, "failures", list)
