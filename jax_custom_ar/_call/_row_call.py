"""A call whose epilogue is a row program."""

import dataclasses
import math
from typing import Any, Self

import jax

from jax_custom_ar._call import _source
from jax_custom_ar._call._arguments import Arrays, Shape, Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._row_arithmetic import evaluate
from jax_custom_ar._call._row_program import RowProgram
from jax_custom_ar._planner._exchanges import in_words

NAMES = {"both": "all_reduce_rows", "scatter": "reduce_scatter_rows", "gather": "rows_all_gather"}
LOCAL_NAME = "map_rows"


@dataclasses.dataclass(frozen=True, repr=False)
class RowCall(Call):
    """Its *frame* is the shape of the rows that one rank's program reads.

    Each of the program's inputs has the frame's rank, and in each dimension its size or 1. Each
    result has the frame's rows, or if it is gathered those of all ranks. A total has none.
    """

    program: RowProgram = dataclasses.field(kw_only=True)

    @classmethod
    def after(cls, plain: Call, program: RowProgram) -> Self:
        """`plain`, which has no epilogue, with the program as one."""
        return cls(plain.source, plain.collective, disabled=plain.disabled, program=program)

    def of(self, operands: Types) -> Self:
        names = (name for name in (*_source.OPERANDS, *self.program.inputs) if name in operands)
        return self.replace(operands=tuple(names))

    def sum_alone(self) -> Call:  # type: ignore[override]
        return Call(collective=self.collective, disabled=self.disabled).sum_alone()

    def __repr__(self) -> str:
        return f"Row{super().__repr__()}[{self.program}]"

    @property
    def name(self) -> str:
        return NAMES[self.ranks.halves] if self.collective else LOCAL_NAME

    @property
    def has_epilogue(self) -> bool:
        return True

    @property
    def operations(self) -> int:
        return len(self.program.instructions)

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(self.program.results)

    @property
    def gathered(self) -> list[str]:
        return self.program.results_of("gathered")

    @property
    def totals(self) -> list[str]:
        return self.program.results_of("total")

    def frame(self, operands: Types) -> Shape:
        return self.ranks.shapes(self.source.shape(operands))[0]

    def result_types(self, operands: Types) -> dict[str, jax.ShapeDtypeStruct]:
        own, whole = self.ranks.shapes(self.source.shape(operands))
        rows = dict.fromkeys(self.gathered, whole[:-1]) | dict.fromkeys(self.totals, ())
        return {
            name: jax.ShapeDtypeStruct((*rows.get(name, own[:-1]), i.elements(own[-1])), i.dtype)
            for name, i in self.program.results.items()
        }

    def scratch(self, rows: int, columns: int) -> Shape | None:
        return self.room_for_totals(len(self.totals), rows, columns) or super().scratch(
            rows, columns
        )

    def _gathered_bytes(self, operands: Types, row: Shape) -> int:
        sent = (self.program.results[name] for name in self.gathered)
        return sum(
            in_words(i.elements(row[0]) * jax.numpy.dtype(i.dtype).itemsize, 128) for i in sent
        )

    def rows_read(self, operands: Types, name: str) -> Shape:
        """The rows that the kernel needs of an input: one run of the frame's dimensions."""
        rows, own = self.frame(operands)[:-1], operands[name].shape[:-1]
        has = [dim for dim, size in enumerate(own) if size > 1] or [0, -1]
        return tuple(size if has[0] <= dim <= has[-1] else 1 for dim, size in enumerate(rows))

    def epilogue_attributes(self, operands: Types, columns: int) -> dict[str, Any]:
        rows = self.frame(operands)[:-1]

        def repeats(own: Shape) -> int:
            last = max((dim for dim, size in enumerate(own[:-1]) if size > 1), default=len(rows))
            return math.prod(rows[last + 1 :])

        program = self.program if self.ranks.world > 1 else self.program.gathering(frozenset())
        each = (repeats(operands[name].shape) for name in program.inputs)
        return {"row_program": repr(program), "repeats": " ".join(map(str, each))}

    def compute(self, operands: Arrays) -> Arrays:
        return evaluate(self.program, self.source.value(operands), operands)
