"""The cases that each suite times."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_custom_ar._planner._strategies import Request, choose
from jax_custom_ar._planner._topology import Topology

_WORLDS = (2, 4, 8)
_USUAL_COLUMNS = (8192, 4096)


class Case(NamedTuple):
    """contender.h gives the values of each field."""

    exchange: str
    pattern: str
    world: int
    rows: int
    columns: int
    rivals: str = "any"

    def __str__(self) -> str:
        ranks = f"{self.exchange} W={self.world} " if self.world > 1 else ""
        return f"{self.pattern} {ranks}{self.rows}x{self.columns}"


def one_shot() -> Iterator[Case]:
    for pattern, world, columns in itertools.product(("norm", "fp8"), _WORLDS, _USUAL_COLUMNS):
        for rows in (1, 2, 4, 8, 16):
            if world * rows <= 32:
                yield Case("one_shot", pattern, world, rows, columns)


def two_shot() -> Iterator[Case]:
    for world, pattern, columns, rows in itertools.product(
        _WORLDS, ("norm", "fp8"), _USUAL_COLUMNS, (256, 1024, 4096)
    ):
        yield Case("two_shot", pattern, world, rows, columns, "two_shot")


def other() -> Iterator[Case]:
    """Widths and row counts that are no powers of two."""
    for world, columns in itertools.product(_WORLDS, (2880, 5120, 7168)):
        yield from (Case("one_shot", "norm", world, rows, columns) for rows in (1, 3))
        yield Case("two_shot", "norm", world, 1001, columns, "two_shot")


def local() -> Iterator[Case]:
    """These have no peer."""
    for pattern, rows, columns in itertools.product(
        ("norm", "fp8", "nvfp4"), (1, 32, 128, 512, 8192), _USUAL_COLUMNS
    ):
        yield Case("none", pattern, 1, rows, columns)


def serving() -> Iterator[Case]:
    """The exchanges planned for a node of H100s. The cases likeliest to hang come last."""
    for rows, columns, world in itertools.product(
        (16, 32, 64, 128, 256), sorted(_USUAL_COLUMNS), _WORLDS
    ):
        node = Topology(world, "nvswitch", card="NVIDIA H100")
        choice = choose(node, Request("deterministic", rows=rows, columns=columns, world=world))
        yield Case(choice.exchange.id, "norm", world, rows, columns)


def norms() -> Iterator[Case]:
    for rows, columns, pattern in itertools.product(
        (1, 16, 128, 1024, 8192, 65536),
        (64, 128, 512, 2048, 4096, 8192, 16384),
        ("in_place", "no_residual"),
    ):
        yield Case("none", pattern, 1, rows, columns)


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    suite.__name__: suite for suite in (one_shot, two_shot, other, local, serving, norms)
}
