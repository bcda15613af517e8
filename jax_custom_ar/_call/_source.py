"""What a rank contributes: `x` itself, or a weighted sum of experts' rows."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_custom_ar._call._arguments import (
    FLOATS,
    Arrays,
    Shape,
    Types,
    array,
    expect_dtype,
    expect_shape,
    given,
    scalar,
)
from jax_custom_ar._call._rounding import rounded, settled

OPERANDS = (
    "x",
    "expert_weights",
    "expert_count",
    "expert_indices",
    "shared",
    "expert_bias",
    "expert_ids",
)
_F32 = jnp.float32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertSum:
    """`x[t] = sum(weights[e, t] * outputs[e, t] for e < count) + shared[t]`.

    Attributes:
      outputs: `[E, m, h]`. Experts from `count` on are never read.
      weights: `[E or more, m]`, float32 or the dtype of `outputs`.
      count: an int32 scalar, which may be traced and is clamped to 0..E. None is E.
      shared: `[m, h]`, this rank's part of the shared experts' result.
      bias: `[E, h]`, in the dtype of `outputs`. Row e is added to each row of `outputs[e]`.
    """

    outputs: ArrayLike
    weights: ArrayLike
    count: ArrayLike | None = None
    shared: ArrayLike | None = None
    bias: ArrayLike | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertGather:
    """`x[t] = sum(weights[t, j] * outputs[indices[t, j]] for j in range(k)) + shared[t]`.

    Attributes:
      outputs: `[p, h]`, the experts' rows in their permuted order.
      indices: int32 `[m, k]`. An index outside 0..p-1 adds nothing.
      weights: `[m, k]`, float32 or the dtype of `outputs`. None is all ones.
      shared: `[m, h]`, this rank's part of the shared experts' result.
      bias: `[E, h]`, in the dtype of `outputs`. Row `ids[t, j]` is added to that term's output.
      ids: int32 `[m, k]`, each term's expert. One outside 0..E-1 has no bias.
    """

    outputs: ArrayLike
    indices: ArrayLike
    weights: ArrayLike | None = None
    shared: ArrayLike | None = None
    bias: ArrayLike | None = None
    ids: ArrayLike | None = None


Input = ArrayLike | ExpertSum | ExpertGather


def is_source(node: Any) -> bool:
    return isinstance(node, ExpertSum | ExpertGather)


@dataclasses.dataclass(frozen=True)
class Source:
    """`x` as it is, and what every source offers."""

    name: ClassVar[str] = "plain"

    def shape(self, operands: Types) -> Shape:
        """The shape of the contribution."""
        return tuple(operands["x"].shape)

    def row_dimensions(self, operands: Types) -> dict[str, range]:
        """Each operand's dimensions that are the contribution's rows. The first sets the layout."""
        return {"x": range(operands["x"].ndim - 1)}

    def check(self, operands: Types) -> None:
        expect_dtype("x", operands["x"], *FLOATS)

    def attributes(self) -> dict[str, Any]:
        return {"source": self.name}

    def value(self, operands: Arrays, exact: bool = True) -> jax.Array:
        """The contribution: with the kernels' bits, or else in a form that suits derivatives."""
        return operands["x"]


class _Experts(Source):
    label: ClassVar[str]

    def _terms(self, operands: Arrays) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        """`[k, m, h]` rows, their `[k, m]` weights, and which of them count."""
        raise NotImplementedError

    def _biases(self, operands: Arrays) -> tuple[jax.Array, jax.Array | bool]:
        """Each term's bias, and whether it has one."""
        raise NotImplementedError

    def _check_terms(self, operands: Types) -> None:
        raise NotImplementedError

    def check(self, operands: Types) -> None:
        x = operands["x"]
        expect_dtype(f"{self.label}.outputs", x, *FLOATS)
        self._check_terms(operands)
        if (weights := operands.get("expert_weights")) is not None:
            expect_dtype(f"{self.label}.weights", weights, x.dtype, _F32)
        if (shared := operands.get("shared")) is not None:
            label, shape = f"{self.label}.shared", self.shape(operands)
            expect_shape(label, shared, shared.shape == shape, f"the sum has shape {shape}")
            expect_dtype(label, shared, x.dtype)
        if (bias := operands.get("expert_bias")) is not None:
            fits = bias.ndim == 2 and bias.shape[1] == x.shape[-1] and bias.shape[0] > 0
            fits &= x.ndim == 2 or bias.shape[0] == x.shape[0]
            rule = f"outputs has shape {x.shape}; pass a row of {x.shape[-1]} for each expert"
            expect_shape(f"{self.label}.bias", bias, fits, rule)
            expect_dtype(f"{self.label}.bias", bias, x.dtype)

    def value(self, operands: Arrays, exact: bool = True) -> jax.Array:
        # Masks act on the factors, so that an unread NaN reaches no gradient.
        rows, weights, counts = self._terms(operands)

        def weighted(values: jax.Array, wanted: jax.Array) -> jax.Array:
            terms = jnp.where(wanted[..., None], values, 0).astype(_F32)
            if weights is not None:
                terms *= jnp.where(wanted, weights, 0).astype(_F32)[..., None]
            return terms

        terms = weighted(rows, counts)
        if "expert_bias" in operands:
            biases, present = self._biases(operands)
            terms = jnp.concatenate([terms, weighted(biases, counts & present)])
        total = sum(settled(terms), jnp.zeros(terms.shape[1:], _F32)) if exact else terms.sum(0)
        if "shared" in operands:
            total += operands["shared"].astype(_F32)
        return rounded(total, operands["x"].dtype) if exact else total.astype(operands["x"].dtype)


class Summed(_Experts):
    name, label = "expert_sum", "ExpertSum"

    def shape(self, operands: Types) -> Shape:
        return tuple(operands["x"].shape[1:])

    def row_dimensions(self, operands: Types) -> dict[str, range]:
        return {"x": range(1, 2), "expert_weights": range(1, 2), "shared": range(1)}

    def _check_terms(self, operands: Types) -> None:
        x, weights = operands["x"], operands.get("expert_weights")
        expect_shape("ExpertSum.outputs", x, x.ndim == 3, "must be [experts, rows, columns]")
        if weights is None:
            raise TypeError("ExpertSum.weights is None; pass an array of shape [experts, rows]")
        fits = weights.shape[1:] == x.shape[1:2] and weights.shape[0] >= x.shape[0]
        rule = f"outputs has shape {x.shape}; pass [{x.shape[0]} or more, {x.shape[1]}]"
        expect_shape("ExpertSum.weights", weights, fits, rule)
        if (count := operands.get("expert_count")) is not None:
            expect_shape("ExpertSum.count", count, count.ndim == 0, "must be a scalar")
            expect_dtype("ExpertSum.count", count, jnp.int32)

    def _terms(self, operands: Arrays) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        x = operands["x"]
        counts = jnp.arange(len(x), dtype=jnp.int32) < operands.get("expert_count", len(x))
        return x, operands["expert_weights"][: len(x)], counts[:, None]

    def _biases(self, operands: Arrays) -> tuple[jax.Array, jax.Array | bool]:
        return operands["expert_bias"].astype(_F32)[:, None], True


class Gathered(_Experts):
    name, label = "expert_gather", "ExpertGather"

    def shape(self, operands: Types) -> Shape:
        return (operands["expert_indices"].shape[0], operands["x"].shape[1])

    def row_dimensions(self, operands: Types) -> dict[str, range]:
        return dict.fromkeys(("expert_indices", "expert_weights", "shared", "expert_ids"), range(1))

    def _check_terms(self, operands: Types) -> None:
        x, indices = operands["x"], operands["expert_indices"]
        expect_shape("ExpertGather.outputs", x, x.ndim == 2, "must be [expert rows, columns]")
        expect_shape("ExpertGather.indices", indices, indices.ndim == 2, "must be [rows, k]")
        expect_dtype("ExpertGather.indices", indices, jnp.int32)
        if (weights := operands.get("expert_weights")) is not None:
            rule = f"indices has shape {indices.shape}; pass one weight per index"
            expect_shape("ExpertGather.weights", weights, weights.shape == indices.shape, rule)
        if ("expert_bias" in operands) != ("expert_ids" in operands):
            raise TypeError("ExpertGather.bias and ExpertGather.ids go together; pass both")
        if (ids := operands.get("expert_ids")) is not None:
            rule = f"indices has shape {indices.shape}; pass one expert per index"
            expect_shape("ExpertGather.ids", ids, ids.shape == indices.shape, rule)
            expect_dtype("ExpertGather.ids", ids, jnp.int32)

    def _biases(self, operands: Arrays) -> tuple[jax.Array, jax.Array | bool]:
        bias, ids = operands["expert_bias"].astype(_F32), operands["expert_ids"].T
        return jnp.take(bias, ids, axis=0, mode="clip"), (ids >= 0) & (ids < len(bias))

    def _terms(self, operands: Arrays) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        x, indices = operands["x"], operands["expert_indices"].T
        weights = operands.get("expert_weights")
        rows = x if len(x) else jnp.pad(x, ((0, 1), (0, 0)))
        # Widened first, so that the cotangents of a row that is read many times add up in float32.
        rows = jnp.take(rows.astype(_F32), indices, axis=0, mode="clip")
        return rows, None if weights is None else weights.T, (indices >= 0) & (indices < len(x))


PLAIN = Source()


def _count(count: Any) -> Any:
    if type(count) is not int:
        return scalar(count)
    if not -(2**31) <= count < 2**31:
        raise ValueError(f"ExpertSum.count is {count}; it must fit int32")
    return np.int32(count)


def read(x: Input) -> tuple[Source, Arrays]:
    """The record and the operands for what a caller passed as `x`."""
    if isinstance(x, ExpertSum):
        return Summed(), {"x": array("ExpertSum.outputs", x.outputs)} | given(
            "ExpertSum.",
            expert_weights=x.weights,
            expert_count=_count(x.count),
            shared=x.shared,
            expert_bias=x.bias,
        )
    if isinstance(x, ExpertGather):
        return Gathered(), {
            "x": array("ExpertGather.outputs", x.outputs),
            "expert_indices": array("ExpertGather.indices", x.indices),
        } | given(
            "ExpertGather.",
            expert_weights=x.weights,
            shared=x.shared,
            expert_bias=x.bias,
            expert_ids=x.ids,
        )
    return PLAIN, {"x": array("x", x)}
