"""Mixture-of-experts sources, which stand in for an `[m, h]` input and are summed in the kernel."""

import dataclasses

import jax
from jax.typing import ArrayLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertSum:
    """`x[t] = sum(weights[e, t] * outputs[e, t] for e < count) + shared[t]`.

    Attributes:
      outputs: `[E, m, h]`. Experts from `count` on are never read.
      weights: `[E or more, m]`, float32 or the dtype of `outputs`.
      count: an int32 scalar, which may be traced and is clamped to 0..E. None is E.
      shared: `[m, h]`, this rank's part of the shared experts' result.
    """

    outputs: ArrayLike
    weights: ArrayLike
    count: ArrayLike | None = None
    shared: ArrayLike | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertGather:
    """`x[t] = sum(weights[t, j] * outputs[indices[t, j]] for j in range(k)) + shared[t]`.

    Attributes:
      outputs: `[p, h]`, the experts' rows in their permuted order.
      indices: int32 `[m, k]`. An index outside 0..p-1 adds nothing.
      weights: `[m, k]`, float32 or the dtype of `outputs`. None is all ones.
      shared: `[m, h]`, this rank's part of the shared experts' result.
    """

    outputs: ArrayLike
    indices: ArrayLike
    weights: ArrayLike | None = None
    shared: ArrayLike | None = None


Source = ArrayLike | ExpertSum | ExpertGather
