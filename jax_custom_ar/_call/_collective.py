"""What ranks exchange: a sum before a call's epilogue, or a gather after it."""

import dataclasses
from typing import Any, Self

from jax_custom_ar._base import _config
from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._arguments import Shape, flag
from jax_custom_ar._planner import _exchanges
from jax_custom_ar._planner._exchanges import Halves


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
      halves: "scatter" is a reduce-scatter, and "gather" an all-gather.
      dimension: the one that either of those divides or joins.
      rejoins: whether both halves run, with the epilogue on a share of that dimension between them.
      invariant: whether an all-gather's results are typed as replicated.
    """

    axes: Axes
    world: int
    strategy: str = "auto"
    default_strategy: str = "auto"
    shard_residual: bool = False
    stacked: tuple[str, ...] | None = None
    stands_in: bool = False
    halves: Halves = "both"
    dimension: int = 0
    invariant: bool = False
    rejoins: bool = False

    @classmethod
    def read(cls, axes: Axes, world: int, strategy: Any, shard_residual: Any = False) -> Self:
        """The record for a caller's arguments."""
        sharded = flag("shard_residual", shard_residual)
        _exchanges.check_strategy(strategy, sharded)
        return cls(
            axes, world, "xla" if _config.disabled() else strategy, default_strategy(), sharded
        )

    @classmethod
    def read_half(cls, halves: Halves, axes: Axes, world: int, strategy: Any) -> Self:
        """The record of a reduce-scatter or an all-gather, along the first dimension."""
        if not axes:
            raise ValueError("axis_name is empty; name an axis")
        named = _exchanges.variants(_exchanges.check_strategy(strategy))
        if named and not any(e.shards_residual and e.bits != "lossy" for e in named):
            raise ValueError(
                f"strategy is {strategy!r}, which has no reduce-scatter or all-gather; use 'auto', "
                "'deterministic', 'two_shot', 'multicast' or 'xla'"
            )
        return dataclasses.replace(cls.read(axes, world, strategy).lossless(), halves=halves)

    def shapes(self, x: Shape) -> tuple[Shape, Shape]:
        """For a rank's contribution of this shape: what its epilogue reads, and what it gets."""
        if not self.divides:
            return x, x
        before, (size, *after) = x[: self.dimension], x[self.dimension :]
        if self.halves == "gather":
            return x, (*before, size * self.world, *after)
        if size % self.world:
            raise ValueError(
                f"x has shape {x}, but {self.world} ranks share its dimension {self.dimension}; "
                "pad that to a multiple"
            )
        share = (*before, size // self.world, *after)
        return share, x if self.rejoins else share

    def lossless(self) -> Self:
        """The same ranks and strategy, unless that one quantises."""

        def unless_lossy(name: str) -> str:
            return "auto" if any(e.bits == "lossy" for e in _exchanges.variants(name)) else name

        return dataclasses.replace(
            self,
            strategy=unless_lossy(self.strategy),
            default_strategy=unless_lossy(self.default_strategy),
        )

    @property
    def is_auto(self) -> bool:
        return self.strategy == self.default_strategy == "auto"

    @property
    def divides(self) -> bool:
        """Whether each rank's epilogue has its share of `dimension`."""
        return self.rejoins or self.halves != "both"

    @property
    def has_owners(self) -> bool:
        """Whether each row's epilogue runs on one rank alone."""
        return self.shard_residual or self.divides

    @property
    def copies(self) -> int:
        """The ranks of one launch."""
        return 1 if self.stacked is None else self.world

    def attributes(self) -> dict[str, Any]:
        return {
            "world": self.world,
            "ranks": self.copies,
            "stacked": " ".join(self.stacked or ()),
            "shard_residual": self.has_owners and self.world > 1,
            "halves": self.halves if self.world > 1 else "both",
        }
