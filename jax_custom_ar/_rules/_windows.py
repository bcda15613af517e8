"""Lets a custom call take runs of larger arrays as its own. See ffi/binding/windows.h."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Window(NamedTuple):
    """A run of an array's elements."""

    first: int
    length: int


def spelled(windows: Mapping[int, Window]) -> str:
    """The attribute, for windows by their buffers' places."""
    return " ".join(f"{place} {w.first} {w.length}" for place, w in windows.items())


@dataclasses.dataclass(frozen=True, eq=False)
class Placing:
    """The windows of one call, by the names of its operands and results.

    Attributes:
      wholes: the type of the array that each of `results` lies in.
      rests: the results whose arrays are partly written already. Those are further operands.
    """

    operands: Mapping[str, Window] = dataclasses.field(default_factory=dict)
    results: Mapping[str, Window] = dataclasses.field(default_factory=dict)
    wholes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rests: Sequence[str] = ()

    @property
    def rest_names(self) -> list[str]:
        return [f"rest{index}" for index in range(len(self.rests))]

    def in_place(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """The operands whose buffers results take: the rests, and of `wanted` the whole arrays."""
        pairs = wanted.items()
        whole = {
            name: to for name, to in pairs if not (name in self.operands or to in self.results)
        }
        return whole | dict(zip(self.rest_names, self.rests, strict=True))

    def attributes(self, operands: Sequence[str], results: Sequence[str]) -> dict[str, str]:
        """For a custom call whose buffers have these names."""
        every = {operands.index(name): window for name, window in self.operands.items()}
        every |= {len(operands) + results.index(name): own for name, own in self.results.items()}
        return {"windows": spelled(every)} if every else {}


NO_WINDOWS = Placing()
