"""The sum over ranks, between a call's source and its epilogue."""

import dataclasses
from typing import Any, Self

from jax_custom_ar._base import _config
from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import flag
from jax_custom_ar._planner import _exchanges


def default_strategy() -> str:
    """The strategy that replaces `auto`."""
    return _config.strategy(_exchanges.STRATEGIES)


@dataclasses.dataclass(frozen=True)
class Collective:
    """Who sums, and how.

    Attributes:
      stacked: set, in place of `axes`, once `vmap` has made the ranks a leading dimension of these
        operands and of all results.
      shard_residual: whether each rank keeps only its own rows of the residual.
      stands_in: whether `fuse` put it in the place of a `psum`, whose results under `vmap` are one
        value and not a copy for each rank.
    """

    axes: Axes
    world: int
    strategy: str = "auto"
    default_strategy: str = "auto"
    shard_residual: bool = False
    stacked: tuple[str, ...] | None = None
    stands_in: bool = False

    @classmethod
    def read(cls, axes: Axes, world: int, strategy: Any, shard_residual: Any = False) -> Self:
        """The record for a caller's arguments."""
        sharded = flag("shard_residual", shard_residual)
        _exchanges.check_strategy(strategy, sharded)
        return cls(
            axes, world, "xla" if _config.disabled() else strategy, default_strategy(), sharded
        )

    def lossless(self) -> Self:
        """The same ranks and strategy, unless that one quantises."""

        def unless_lossy(name: str) -> str:
            return "auto" if any(e.bits == "lossy" for e in _exchanges.variants(name)) else name

        return dataclasses.replace(
            self,
            strategy=unless_lossy(self.strategy),
            default_strategy=unless_lossy(self.default_strategy),
        )

    def attributes(self) -> dict[str, Any]:
        return {
            "world": self.world,
            "ranks": 1 if self.stacked is None else self.world,
            "stacked": " ".join(self.stacked or ()),
            "shard_residual": self.shard_residual and self.world > 1,
        }
