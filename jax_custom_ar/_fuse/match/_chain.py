"""What one call stands in for."""

import dataclasses
from typing import Any

from jax.extend.core import Var

from jax_custom_ar._call._arguments import Shape
from jax_custom_ar._call._row_program import FLOAT_TYPES
from jax_custom_ar._fuse.match._fp8 import Fp8
from jax_custom_ar._fuse.match._sums import Term, is_sum
from jax_custom_ar._ir._graph import Graph, dtype, shape
from jax_custom_ar._ir._program import Program, Step, Value, free_axes
from jax_custom_ar._ir._row_writer import Rows


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """One call, which gives `residuals`, `norms` and the results of `fp8`.

    With a row program, `operands` and `residuals` are that program's operands and results. With
    neither it is a plain all-reduce, and its `operands` are added afterwards.

    Attributes:
      dtype: of the ranks' parts.
      options: the call's keywords that are not arrays.
      squares: their sum in each row, which a backward pass reads. Where the columns are split, it
        would otherwise take a collective.
      multiplied: whether a matmul reads the norm, or a scan that may hold one.
      has_whole_residual: whether an earlier call, or iteration, gives that with whole columns.
      pre_norm: whether a norm, with a weight or without, comes before the residual.
      rows_shape: in which `rows` reads the sum.
      total: that sum in the model.
      place: the value in whose place the call goes, if that is not its first result.
    """

    terms: tuple[Term, ...]
    dtype: Any
    operands: dict[str, Value]
    residuals: tuple[Var, ...]
    norms: tuple[Var, ...] = ()
    options: dict[str, Any] | None = None
    fp8: Fp8 | None = None
    squares: tuple[Var, ...] = ()
    multiplied: bool = False
    has_whole_residual: bool = False
    pre_norm: bool = False
    notes: tuple[str, ...] = ()
    rows: Rows | None = None
    rows_shape: Shape = ()
    total: Var | None = None
    place: Var | None = None

    def replace(self, **changes: Any) -> "Chain":
        return dataclasses.replace(self, **changes)

    @property
    def has_norm(self) -> bool:
        return self.options is not None

    @property
    def has_epilogue(self) -> bool:
        return self.has_norm or self.rows is not None

    @property
    def reduces(self) -> bool:
        """Whether it has a norm, or anything else that takes a whole row."""
        return self.has_norm or bool(self.rows and self.rows.program.passes > 1)

    @property
    def frame(self) -> Shape:
        """The shape that the call gives the sum."""
        return self.rows_shape or shape(self.residuals[0])

    @property
    def centred(self) -> bool:
        return bool(self.options and self.options.get("subtract_mean"))

    @property
    def written(self) -> bool:
        return self.terms[0].written

    @property
    def scatters(self) -> bool:
        return self.terms[0].scatters

    @property
    def undecided(self) -> bool:
        """Whether only XLA's partitioner will know if there is a sum."""
        return not self.written and free_axes(self.residuals[0].aval)[1]

    @property
    def sums(self) -> list[Step]:
        steps = (step for term in self.terms for step in (*term.steps, *term.mix.steps))
        return [step for step in dict.fromkeys(steps) if is_sum(step)]

    @property
    def values(self) -> tuple[Value, ...]:
        """What the call takes."""
        return (*(value for term in self.terms for value in term.values), *self.operands.values())

    @property
    def recomputed(self) -> list[Var]:
        """What the model's steps read, and the call makes again from `values`."""
        return [step.outputs[0] for step in self.rows.shared] if self.rows else []

    @property
    def results(self) -> tuple[Var, ...]:
        return self.residuals + self.norms + (self.fp8.results if self.fp8 else ()) + self.squares

    @property
    def totals(self) -> list[int]:
        """The places among `results` of those that are sums over the rows."""
        operations = self.rows.operations if self.rows else []
        return [index for index, operation in enumerate(operations) if operation == "total"]

    @property
    def gathered_together(self) -> list[set[int]]:
        """The places of the results that a call can gather after it has scattered the rows."""
        if not self.rows:
            first = len(self.residuals)
            return [{*range(first, len(self.results) - len(self.squares))}]
        by_buffer: dict[int, set[int]] = {}
        for index, (var, place) in enumerate(zip(self.results, self.rows.places, strict=True)):
            if str(dtype(var)) in FLOAT_TYPES and index not in self.totals:
                by_buffer.setdefault(place, set()).add(index)
        return [*by_buffer.values()]

    @property
    def shown(self) -> tuple[Var, ...]:
        """The model's values whose shardings say where the call's rows belong."""
        return (*self.results, self.total) if self.total else self.results

    @property
    def with_twins(self) -> tuple[Var, ...]:
        """The results that later steps may read with whole columns."""
        offered = self.has_norm and not self.written
        return self.residuals + self.norms if offered else ()

    def in_words(self, term: Term) -> tuple[str, ...]:
        """What the call does to one of its terms."""
        steps = ["psum_scatter" if self.scatters else "psum", *["scale"] * term.scaled]
        if self.rows:
            return (*steps, "row program")
        steps += ["bias"] * ("bias" in self.operands) + ["norm"] * self.pre_norm
        steps += ["residual"] * ("residual" in self.operands)
        return (*steps, "layer_norm" if self.centred else "norm", *["fp8"] * bool(self.fp8))

    def anchor(self, graph: Graph) -> Step:
        """The step in whose place the call goes."""
        step = graph.maker(self.place or self.residuals[0])
        assert step is not None
        return step

    def original(self, graph: Graph) -> Program:
        return graph.between((*self.values, *self.recomputed), self.results)
