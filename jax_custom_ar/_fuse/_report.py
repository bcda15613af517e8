"""What `fuse` did with each `psum`."""

import dataclasses

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_custom_ar._fuse._graph import dtype, shape


@dataclasses.dataclass(frozen=True)
class Site:
    """One `psum` in the traced program. In a loop it stands for every iteration.

    Attributes:
      source: its file, line and function.
      operand: the type of its result.
      steps: what the call does, such as ("psum", "residual", "norm"); empty if it was not fused.
      reason: why it was not fused, or else why any part of its chain was left as it was.
    """

    source: str
    operand: str
    steps: tuple[str, ...] = ()
    reason: str = ""

    @classmethod
    def of(cls, psum: JaxprEqn, steps: tuple[str, ...] = (), reason: str = "") -> "Site":
        total = psum.outvars[0]
        operand = f"{dtype(total)}[{','.join(map(str, shape(total)))}]"
        return cls(source_info_util.summarize(psum.source_info), operand, steps, reason)

    def __str__(self) -> str:
        outcome = "; ".join(filter(None, (" -> ".join(self.steps), self.reason)))
        return f"{self.source}, {self.operand}: {outcome}"


@dataclasses.dataclass(frozen=True)
class Report:
    """The sums that became fused calls, and those that stay `lax.psum`."""

    fused: tuple[Site, ...]
    missed: tuple[Site, ...]

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} of {len(self.fused) + len(self.missed)} sums fused"]
        lines += [f"  fused  {site}" for site in self.fused]
        lines += [f"  missed {site}" for site in self.missed]
        return "\n".join(lines)
