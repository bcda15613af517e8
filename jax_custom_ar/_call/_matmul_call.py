"""A call with its matmuls: the one that makes its input, and those that read its norm."""

import dataclasses
import math
from typing import Any, Self

import jax
from jax import lax

from jax_custom_ar._base import _config
from jax_custom_ar._call import _epilogue
from jax_custom_ar._call._arguments import Types, pick
from jax_custom_ar._call._call import Call
from jax_custom_ar._planner import _matmuls

_NEXT = "next_weight"


def matmul(a: jax.Array, w: jax.Array, transposed: bool) -> jax.Array:
    return lax.dot_general(a, w, (((a.ndim - 1,), (int(transposed),)), ((), ())))


@dataclasses.dataclass(frozen=True, repr=False)
class MatmulCall(Call):
    """The operands "a" and "w" stand for "x". Each "next_weighti" has the result "producti".

    Stored programs hold those names.

    Attributes:
      w_transposed: whether that is `[h, k]`.
      next_transposed: whether each of those is `[n, h]`.
      matmuls: JAX_CUSTOM_AR_MATMULS.
    """

    w_transposed: bool = False
    next_transposed: bool = False
    matmuls: str = "auto"

    @classmethod
    def around(cls, call: Call, w_transposed: bool, next_transposed: bool) -> Self:
        flags: dict[str, Any] = {"w_transposed": w_transposed, "next_transposed": next_transposed}
        return cls(**vars(call) | flags, matmuls=_config.matmuls())

    @staticmethod
    def named(weights: Any) -> dict[str, Any]:
        return {f"{_NEXT}{i}": weight for i, weight in enumerate(weights)}

    def of(self, operands: Types) -> Self:
        return self.replace(operands=tuple(operands))

    def __repr__(self) -> str:
        return (
            f"MatmulCall{super().__repr__(), self.w_transposed, self.next_transposed, self.matmuls}"
        )

    @property
    def name(self) -> str:
        return f"matmul_{super().name}"

    @property
    def next_results(self) -> dict[str, str]:
        """The result of each weight that follows."""
        return {n: n.replace(_NEXT, "product") for n in self.operands if n.startswith(_NEXT)}

    @property
    def inner(self) -> Call:
        """The call between the matmuls."""
        call = Call(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Call)})
        return call.of(dict.fromkeys(("x", *self.operands)))

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.inner.results, *self.next_results.values())

    def single(self) -> list[str]:
        """The results that are the same for all ranks of a launch, and so are made once."""
        if (stacked := self.ranks.stacked) is None:
            return []
        x = ["x"] * {"a", "w"}.isdisjoint(stacked)
        return x + [*self.next_results.values()] * self.next_results.keys().isdisjoint(stacked)

    def inner_types(self, operands: Types) -> dict[str, Any]:
        """The operands of `inner`, from one rank's own."""
        a, hidden = operands["a"], operands["w"].shape[not self.w_transposed]
        x = jax.ShapeDtypeStruct((*a.shape[:-1], hidden), a.dtype)
        return {"x": x} | pick(operands, *_epilogue.OPERANDS)

    def why_apart(self, operands: Types, card: str = _matmuls.BEST_CARD) -> str:
        """Why XLA runs the matmuls of a rank's `operands` on that card, or by default on any."""
        assert self.epilogue is not None
        if self.matmuls == "off":
            return "JAX_CUSTOM_AR_MATMULS is off"
        if self.quant or self.epilogue.wide_norm or self.ranks.has_owners:
            return "the call has a quantiser, a float32 norm or a sharded residual"
        a, hidden = operands["a"], operands["w"].shape[not self.w_transposed]
        columns = [operands[name].shape[not self.next_transposed] for name in self.next_results]
        rows, sizes = math.prod(a.shape[:-1]), (a.shape[-1], hidden, columns)
        reason = _matmuls.why_no_kernel(rows, a.dtype.itemsize, *sizes)
        if reason or self.matmuls == "on":
            return reason
        return _matmuls.why_no_gain(rows, self.w_transposed or self.next_transposed, *sizes, card)

    def may_prefetch(self, operands: Types, exchange: str = "one_shot") -> bool:
        """Whether the call gains by fetching the first weight that follows, if that is XLA's."""
        weight = operands.get(f"{_NEXT}0")
        if weight is None or not _config.prefetch() or "norm" not in self.results:
            return False
        *rows, hidden = self.inner_types(operands)["x"].shape
        size = weight.size * weight.dtype.itemsize
        return _matmuls.gains_by_prefetch(exchange, math.prod(rows), hidden, size)

    def attributes(self) -> dict[str, Any]:
        return {
            "w_transposed": self.w_transposed,
            "next_transposed": self.next_transposed,
            "single": " ".join(self.single()),
        }
