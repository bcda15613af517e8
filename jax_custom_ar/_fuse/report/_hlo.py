"""The text of an HLO module as instructions, each with its frames and how often it runs."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jax_custom_ar._fuse.report._sources import Frames

LOOP, BRANCH = "a loop of unknown length", "a branch"

_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.+?) ([a-z][a-z-]*)\(")
_CALLEES = re.compile(r", (\w+_computations?|to_apply|calls|body|condition)=(\{.*?\}|%?[\w.-]+)")
_DTYPE = re.compile(r"(bf|f|s|u|c)(\d+)(\w*)")
_FAMILIES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}


class Array(NamedTuple):
    """`dtype` is NumPy's name for it."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return -(-self.size * jax.dtypes.itemsize_bits(self.dtype) // 8)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Runs(NamedTuple):
    """How often something runs, with one pass through each of `within`, which only a run knows."""

    times: int = 1
    within: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    type: str
    opcode: str
    text: str
    computation: str

    @property
    def op_name(self) -> str:
        """The path of scopes to its primitive."""
        return field(self.text, "op_name")

    def results(self) -> list[Array]:
        """Without the operands and the state that the type of an asynchronous start also holds."""
        types = re.sub(r"\{.*?\}|/\*.*?\*/", "", self.type)
        plain = self.opcode == "all-reduce-start" and not types.startswith("((")
        if plain or not self.opcode.endswith(("-start", "send")):
            return _arrays(types)
        parts = re.findall(r"\([^()]*\)|\w+\[.*?\]", types[1:-1])
        return _arrays(parts[self.opcode != "send"])


def field(text: str, name: str) -> str:
    """The value of `name=value`, or of `name = value` as in a custom call's attributes."""
    found = re.search(rf'\b{name} ?= ?(?:\\?"([^"\\]*)|(\d+))', text)
    return (found[1] or found[2] or "") if found else ""


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _arrays(types: str) -> list[Array]:
    def dtype(name: str) -> str:
        parts = _DTYPE.fullmatch(name)
        return f"{_FAMILIES[parts[1]]}{parts[2]}_{parts[3]}".rstrip("_") if parts else "bool"

    found = re.findall(r"(\w+)\[(.*?)\]", types)
    return [Array(dtype(name), integers(shape)) for name, shape in found if name != "token"]


def _table(text: str, title: str) -> dict[str, str]:
    section = text.partition(f"\n{title}\n")[2].partition("\n\n")[0]
    return dict(line.split(" ", 1) for line in section.splitlines())


def _callees(instruction: Instruction) -> Iterator[tuple[str, Runs]]:
    """The computations that it runs, and how often each time."""
    if instruction.opcode.endswith(("-update", "-done")):
        return
    for role, names in _CALLEES.findall(instruction.text):
        runs = Runs()
        if instruction.opcode == "conditional":
            runs = Runs(1, frozenset([BRANCH]))
        elif instruction.opcode == "while":
            trips = re.search(r"known_trip_count\W+(?:n\W+(\d+))?", instruction.text)
            runs = Runs(1, frozenset([LOOP]))
            if trips:  # A count of 0 is printed as no field at all.
                runs = Runs(int(trips[1] or 0) + (role == "condition"))
        for name in re.findall(r"[\w.-]+", names):
            yield name, runs


class Module:
    def __init__(self, text: str) -> None:
        self.devices = int(field(text.partition("\n")[0], "num_partitions") or 1)
        self.instructions: list[Instruction] = []
        self._entry = computation = ""
        self._callers: dict[str, list[tuple[Instruction, Runs]]] = collections.defaultdict(list)
        for line in text.splitlines():
            if found := _INSTRUCTION.match(line):
                instruction = Instruction(found[1], found[2], found[3], line, computation)
                self.instructions.append(instruction)
                for callee, runs in _callees(instruction):
                    self._callers[callee].append((instruction, runs))
            elif found := _COMPUTATION.match(line):
                computation = found[2]
                self._entry = computation if found[1] else self._entry
        titles = "FileNames", "FunctionNames", "FileLocations", "StackFrames"
        self._files, self._functions, self._places, self._frames = (_table(text, t) for t in titles)
        self.runs = functools.cache(self._runs)

    def _runs(self, computation: str) -> Runs:
        times, within = int(computation == self._entry), frozenset[str]()
        for caller, each in self._callers[computation]:
            outer = self.runs(caller.computation)
            times, within = times + outer.times * each.times, within | outer.within | each.within
        return Runs(times, within)

    def enclosing(self, instruction: Instruction) -> Iterator[Instruction]:
        """The instruction, and then the loops and calls around it."""
        yield instruction
        for caller, _ in self._callers[instruction.computation][:1]:
            yield from self.enclosing(caller)

    def frames(self, instruction: Instruction) -> Frames:
        # XLA may print parents' numbers one too high. The first frame has none, and shows it.
        offset = int(field(self._frames.get("1", ""), "parent_frame_id") or 0)
        found, number = [], int(field(instruction.text, "stack_frame_id") or 0)
        while frame := self._frames.get(str(number)):
            at = self._places[field(frame, "file_location_id")]
            file = self._files[field(at, "file_name_id")][1:-1]
            function = self._functions[field(at, "function_name_id")][1:-1]
            column = f":{field(at, 'column')}" * (field(at, "column") != "0")
            found.append(f"{file}:{field(at, 'line')}{column} ({function})")
            number = min(int(field(frame, "parent_frame_id")) - offset, number - 1)
        return tuple(found)
