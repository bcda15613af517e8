"""A function of rows as a list of instructions. docs/internals/row-programs.md has their meaning.

ffi/host/row_program.cc reads the text of one, and checks it again.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

VERSION = 1
MAX_INSTRUCTIONS, MAX_INPUTS, MAX_RESULTS, MAX_PASSES = 256, 16, 8, 8
# A call with totals over its rows gives each row one block, which holds them in shared memory.
MAX_TOTALS, MAX_TOTALLED_ROW_BYTES = 2, 16 << 10
MAX_GROUP_BYTES = 512  # of the sum's columns, which one warp then holds
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn")
INTEGER_TYPES = ("int32", "int8")
TYPES = (*FLOAT_TYPES, *INTEGER_TYPES, "bool")
ROW = 0  # in the place of a number of columns, all of them


class Instruction(NamedTuple):
    """`values` are the indices of earlier instructions.

    Attributes:
      number: whether an input has columns, a constant's bits, the columns that a reduction joins,
        or those for each element of a result.
    """

    operation: str
    dtype: str
    values: tuple[int, ...] = ()
    number: int | None = None

    @property
    def is_result(self) -> bool:
        return self.operation in ("result", "gathered", "total")

    @property
    def reduces_row(self) -> bool:
        return self.operation.startswith("reduce_") and self.number == ROW

    def elements(self, columns: int) -> int:
        """In each row of an input or a result."""
        return columns // self.number if self.number else 1

    def __str__(self) -> str:
        numbers = self.values if self.number is None else (*self.values, self.number)
        return " ".join([self.operation, self.dtype, *map(str, numbers)])


@dataclasses.dataclass(frozen=True, repr=False)
class RowProgram:
    """The first instruction is the sum."""

    instructions: tuple[Instruction, ...]

    def __repr__(self) -> str:
        return ";".join(map(str, (VERSION, *self.instructions)))

    @property
    def inputs(self) -> dict[str, Instruction]:
        found = (i for i in self.instructions if i.operation == "input")
        return {f"in{place}": i for place, i in enumerate(found)}

    @property
    def results(self) -> dict[str, Instruction]:
        found = (i for i in self.instructions if i.is_result)
        return {f"out{place}": i for place, i in enumerate(found)}

    def results_of(self, operation: str) -> list[str]:
        return [name for name, i in self.results.items() if i.operation == operation]

    @property
    def passes(self) -> int:
        """Over the row. Each reduction of it that waits for another adds one."""
        own: list[int] = []
        for i in self.instructions:
            own.append(max((own[value] for value in i.values), default=0) + i.reduces_row)
        return 1 + max(own)

    def sources(self) -> dict[str, frozenset[str]]:
        """For each result, the inputs that it depends on."""
        names, own = iter(self.inputs), list[frozenset[str]]()
        for i in self.instructions:
            read = [next(names)] if i.operation == "input" else []
            own.append(frozenset(read).union(*(own[value] for value in i.values)))
        return {name: own[i.values[0]] for name, i in self.results.items()}

    def gathering(self, names: Collection[str]) -> "RowProgram":
        """The same program, in which an all-gather sends these results and no others."""
        own = dict.fromkeys(names, "gathered") | dict.fromkeys(self.results_of("total"), "total")
        kinds = iter(own.get(name, "result") for name in self.results)
        each = (i._replace(operation=next(kinds)) if i.is_result else i for i in self.instructions)
        return RowProgram(tuple(each))

    def why_too_large(self) -> str:
        sizes = (
            (len(self.inputs), MAX_INPUTS, "reads {} arrays"),
            (len(self.results), MAX_RESULTS, "has {} results"),
            (len(self.results_of("total")), MAX_TOTALS, "has {} sums over rows"),
            (len(self.instructions), MAX_INSTRUCTIONS, "has {} operations"),
            (self.passes - 1, MAX_PASSES - 1, "has {} reductions that wait for each other"),
        )
        over = (f"it {what.format(n)}, and the most is {m}" for n, m, what in sizes if n > m)
        return next(over, "")
