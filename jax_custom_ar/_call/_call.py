"""A call as its three records, and the one rule for the shapes of its operands and results."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax

from jax_custom_ar._base import _config
from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call import _epilogue, _norm, _source
from jax_custom_ar._call._arguments import Arrays, Shape, Types
from jax_custom_ar._call._collective import Collective
from jax_custom_ar._call._epilogue import Epilogue
from jax_custom_ar._call._quant import Format, NormOutput
from jax_custom_ar._call._rows import shard_rows
from jax_custom_ar._call._source import PLAIN, Input, Source
from jax_custom_ar._planner._exchanges import in_words
from jax_custom_ar._planner._route import flat
from jax_custom_ar._planner._strategies import Request

_ALONE = Collective((), 1)
# A row that fits neither registers nor shared memory waits in a scratch result, which has a row for
# each block. The first figure is kSharedRowColumns in ffi/shared/basics.h.
SHARED_ROW_COLUMNS = 24576
_SCRATCH_ROWS = 128
# It has room for the totals of 1024 threads on each of this many multiprocessors.
_MULTIPROCESSORS = 160
# A plain reduce-scatter or all-gather is cut into rows of this many bytes, in whole words.
# Short ones spread a small share over many multiprocessors, and long ones amortise a row's waits.
_SHORTEST_ROW_BYTES, _USUAL_ROW_BYTES, _LONGEST_ROW_BYTES = 512, 8192, 16384
_LONG_RUN_BYTES = 128 << 10
_USUAL_OPERATIONS, _RARE_OPERATIONS = 8, 30
_NAMES = {
    "both": ("all_reduce", "all_reduce_rms_norm"),
    "scatter": ("reduce_scatter", "reduce_scatter_rms_norm"),
    "gather": ("all_gather", "rms_norm_all_gather"),
}
NAMES = ("rms_norm", *(name for pair in _NAMES.values() for name in pair))


def _row_length(run: int, itemsize: int, ranks: Collective) -> int:
    """The columns of the rows into which `run` consecutive elements are cut."""
    # From four ranks on, a pipeline sums the usual ones faster; see ffi/host/shapes.cc.
    long = run * itemsize >= _LONG_RUN_BYTES and (ranks.world < 4 or ranks.halves == "gather")
    longest = _LONGEST_ROW_BYTES if long else _USUAL_ROW_BYTES
    lengths = range(longest // itemsize, _SHORTEST_ROW_BYTES // itemsize - 1, -1)
    divisors = [length for length in lengths if run % length == 0]
    return min(divisors, key=lambda length: length * itemsize % 16 != 0, default=run)


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything about a call that is known while tracing, other than its shapes.

    Attributes:
      operands: the names of those that are present, in the primitive's order.
      disabled: whether JAX_CUSTOM_AR_DISABLE was set.
      in_place: whether the new residual takes the old one's buffer. XLA copies that if it is
        needed again.
      sums_in_place: whether a plain all-reduce's result takes the buffer of `x` in the same way.
    """

    source: Source = PLAIN
    collective: Collective | None = None
    epilogue: Epilogue | None = None
    operands: tuple[str, ...] = ()
    disabled: bool = False
    in_place: bool = True
    sums_in_place: bool = False

    @classmethod
    def read(
        cls, x: Input, collective: Collective | None, options: Mapping[str, Any] | None
    ) -> tuple[Self, Arrays]:
        """The call and its operands for a caller's arguments. None as `options` is no epilogue."""
        source, operands = _source.read(x)
        epilogue, more = (None, {}) if options is None else _epilogue.read(**options)
        operands |= more
        return cls(source, collective, epilogue, disabled=_config.disabled()).of(operands), operands

    def of(self, operands: Types) -> Self:
        """The call with exactly these operands."""
        names = (name for name in _source.OPERANDS + _epilogue.OPERANDS if name in operands)
        return self.replace(operands=tuple(names))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def across(self, **changes: Any) -> Self:
        """The call with some fields of its collective changed."""
        return self.replace(collective=dataclasses.replace(self.ranks, **changes))

    def quantised(self, quant: Format | None) -> Self:
        assert self.epilogue is not None
        return self.replace(epilogue=dataclasses.replace(self.epilogue, quant=quant))

    def sum_alone(self) -> Self:
        """The same collective, of a plain source and with no epilogue."""
        stacked = None if self.ranks.stacked is None else ("x",)
        plain = Call(collective=self.collective, operands=("x",), disabled=self.disabled)
        return self.replace(
            **vars(plain.across(shard_residual=False, rejoins=False, stacked=stacked))
        )

    def __repr__(self) -> str:
        parts = (self.source, self.collective, self.epilogue, self.operands)
        return f"Call({', '.join(str(p) for p in parts if p)}{', disabled' * self.disabled})"

    @property
    def ranks(self) -> Collective:
        """The collective, or one of a single rank for a call that has none."""
        return self.collective or _ALONE

    @property
    def axes(self) -> Axes:
        return self.ranks.axes

    @property
    def quant(self) -> Format | None:
        return self.epilogue.quant if self.epilogue else None

    @property
    def has_epilogue(self) -> bool:
        return self.epilogue is not None

    @property
    def keeps_rows(self) -> bool:
        """Whether the kernel must keep to the rows of `x`. A plain sum is cut wherever suits it."""
        return self.has_epilogue or self.source != PLAIN

    @property
    def name(self) -> str:
        if self.epilogue and not self.collective:
            return "rms_norm"
        return _NAMES[self.ranks.halves][self.epilogue is not None]

    @property
    def sums(self) -> bool:
        return self.collective is not None and self.collective.halves != "gather"

    @property
    def has_first_norm(self) -> bool:
        return "pre_weight" in self.operands or bool(self.epilogue and self.epilogue.pre_norm)

    @property
    def operations(self) -> int:
        """The instructions of a row program that takes about as long as the epilogue."""
        if not self.epilogue:
            return 0
        return _RARE_OPERATIONS if self.quant or self.has_first_norm else _USUAL_OPERATIONS

    @property
    def results(self) -> tuple[str, ...]:
        if not self.epilogue:
            return ("sum",)
        adds = not set(_epilogue.BEFORE_RESIDUAL).isdisjoint(self.operands)
        return self.epilogue.results(adds or self.sums or self.source != PLAIN)

    def one_rank(self, operands: Types) -> dict[str, jax.ShapeDtypeStruct]:
        """The operands' types as one rank sees them."""
        stacked = self.ranks.stacked or ()
        return {
            name: jax.ShapeDtypeStruct(a.shape[1:] if name in stacked else a.shape, a.dtype)
            for name, a in operands.items()
        }

    def result_types(self, operands: Types) -> dict[str, jax.ShapeDtypeStruct]:
        """One rank's results. Raises, naming the argument, if the operands do not fit together."""
        self.source.check(operands)
        (shape, whole), share = self.ranks.shapes(self.source.shape(operands)), None
        if not self.epilogue:
            return {"sum": jax.ShapeDtypeStruct(whole, operands["x"].dtype)}
        if not shape or shape[-1] == 0:
            raise ValueError(f"x has shape {shape}; a norm needs rows of at least one column")
        if self.ranks.shard_residual and not self.ranks.divides:
            share = (shard_rows(math.prod(shape[:-1]), self.ranks.world), shape[-1])
        self.epilogue.check(operands, shape, share)
        types = self.epilogue.result_types(operands, whole, share or shape)
        return {name: jax.ShapeDtypeStruct(*types[name]) for name in self.results}

    def scratch(self, rows: int, columns: int) -> Shape | None:
        """The shape of the float32 result that is the kernel's own, if it needs one."""
        if not self.has_epilogue or columns <= SHARED_ROW_COLUMNS:
            return None
        return self.ranks.copies, min(rows, _SCRATCH_ROWS), -(-columns // 8) * 8

    def room_for_totals(self, totals: int, rows: int, columns: int) -> Shape | None:
        teams = min(rows, _MULTIPROCESSORS * 1024 * 16 // columns)
        return (self.ranks.copies * totals, teams, columns) if totals else None

    def message(self, operands: Types) -> tuple[int, int, int]:
        """The rows and columns of all ranks together, with 1 for a symbolic size.

        The last is how many rows of one rank's share lie side by side, or 0 if all do.
        """
        ranks, given = self.ranks, self.source.shape(operands) or (1,)
        own, _ = ranks.shapes(given)
        own = tuple(size if isinstance(size, int) else 1 for size in own)
        if not ranks.divides:
            return math.prod(own[:-1]), own[-1], 0
        run = math.prod(own[ranks.dimension :])
        itemsize = operands["x"].dtype.itemsize
        columns = own[-1] if self.keeps_rows else _row_length(run, itemsize, ranks)
        return ranks.world * math.prod(own) // (columns or 1), columns, run // (columns or 1)

    def request(self, operands: Types) -> Request:
        """What the call's plan depends on. `operands` are one rank's."""
        (rows, columns, _), ranks = self.message(operands), self.ranks
        symbolic = not all(isinstance(n, int) for a in operands.values() for n in a.shape)
        request = Request(
            rows=rows,
            columns=columns,
            itemsize=operands["x"].dtype.itemsize,
            shard_residual=ranks.has_owners,
            gathered_row_bytes=self._gathered_bytes(operands, (columns,)),
            halves=ranks.halves,
            strategy=ranks.strategy,
            default_strategy=ranks.default_strategy,
            vmap=ranks.stacked is not None,
            epilogue=self.has_epilogue,
            world=ranks.world if self.collective else None,
            disabled=self.disabled,
            symbolic=symbolic,
            pipelines=self.source == PLAIN and self._scales_suit_registers(operands, columns),
        )
        return request if self.keeps_rows or ranks.has_owners else flat(request)

    def _scales_suit_registers(self, operands: Types, columns: int) -> bool:
        """Whether a scale's values are a row or some lanes' words, as in `Spec::scale_scope`."""
        block = self.epilogue_attributes(operands, columns).get("quant_block") or columns
        words = block * operands["x"].dtype.itemsize / 16
        return block == columns or words in (1, 2, 4, 8, 16, 32)

    def _gathered_bytes(self, operands: Types, row: Shape) -> int:
        """What a row's owner sends to each peer, if rows have owners."""
        if not (self.epilogue and self.ranks.has_owners):
            return self.ranks.has_owners * in_words(row[0] * operands["x"].dtype.itemsize)
        linear = dataclasses.replace(self.epilogue, quant=self.quant and self.quant.linear())
        types = linear.result_types(operands, row, row)
        if self.quant and self.quant.layout == "packed":
            types["scales"] = types["scales"][0], "uint8"
        sent = (types[name] for name in self.results if name != "residual")
        return sum(in_words(math.prod(s) * jax.dtypes.itemsize_bits(d), 128) for s, d in sent)

    def epilogue_attributes(self, operands: Types, columns: int) -> dict[str, Any]:
        return (self.epilogue or Epilogue()).attributes(columns)

    def compute(self, operands: Arrays) -> Arrays:
        """The results of a call that has no collective, in plain JAX with the kernels' bits."""
        total = self.source.value(operands)
        results = _norm.finish(self.epilogue, total, operands) if self.epilogue else {"sum": total}
        return {name: results[name] for name in self.of(operands).results}


def norm_output(results: Arrays, x: Any = None) -> NormOutput:
    """A call's results as its caller gets them. `x` is the residual if nothing was added to it."""
    return NormOutput(
        results.get("norm"), results.get("residual", x), results.get("quant"), results.get("scales")
    )
