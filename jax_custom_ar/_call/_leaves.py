"""A call on several arrays at once: their sums, or their norms over all ranks' columns."""

import dataclasses
import math
from typing import Any, Self

import jax

from jax_custom_ar._call._arguments import Types
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._epilogue import Epilogue
from jax_custom_ar._planner._strategies import Request

MAX_LEAVES = 96  # kMaxLeaves in ffi/shared/params.h


@dataclasses.dataclass(frozen=True, repr=False)
class Leaves(Call):
    """Leaf i has the operand "xi", perhaps "weighti", and the result "outi".

    All have one dtype, and with an epilogue as many rows.
    """

    def of(self, operands: Types) -> Self:
        return self.replace(operands=tuple(operands))

    @property
    def name(self) -> str:
        return "sharded_rms_norm" if self.epilogue else "all_reduce_leaves"

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.operands if name.startswith("x")]

    @property
    def results(self) -> tuple[str, ...]:
        return tuple(name.replace("x", "out") for name in self.inputs)

    def one_leaf(self) -> Call:
        """The plain all-reduce over the same ranks."""
        return Call(collective=self.collective, disabled=self.disabled).sum_alone()

    def request(self, operands: Types) -> Request:
        if self.epilogue:  # A word travels for each row.
            shape = (len(self.inputs), *operands["x0"].shape[:-1], 4)
            message = jax.ShapeDtypeStruct(shape, "float32")
        else:
            size = sum(math.prod(operands[name].shape) for name in self.inputs)
            message = jax.ShapeDtypeStruct((size,), operands["x0"].dtype)
        return dataclasses.replace(self.one_leaf().request({"x": message}), pipelines=False)

    def attributes(self, operands: Types, exchange: str) -> dict[str, Any]:
        shapes = [operands[name].shape for name in self.inputs]
        sizes = [shape[-1] if self.epilogue else math.prod(shape) for shape in shapes]
        options, dtype = self.epilogue or Epilogue(), operands["x0"].dtype
        return {
            "call": f"{self.name}({len(sizes)} of {dtype}, {sum(sizes)} wide) by {exchange}",
            "leaves": " ".join(map(str, sizes)),
            "rows": math.prod(shapes[0][:-1]) if self.epilogue else 0,
            "exchange": "squares" if self.epilogue else exchange,
            "eps": options.eps,
            "weight_offset": options.weight_offset,
            "round_before_weight": options.round_before_weight,
        }
