"""What became of each all-reduce."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from jax_custom_ar._fuse._compiled import Collective
from jax_custom_ar._fuse._findings import SCOPE_PATTERN, Finding

_PSUM = re.compile(r"\bpsum\w*$")
_BY_PLAN = "the plan gives this message to XLA's psum; explain says why"
_UNKNOWN = "it comes from {}, which is no psum, and no matmul or look-up before a norm"


@dataclasses.dataclass(frozen=True)
class Site:
    """One all-reduce. In a loop it stands for every iteration.

    Attributes:
      source: its file, line and function.
      operand: the type of its result.
      steps: what the call does, such as ("psum", "residual", "norm"); empty if it was not fused.
      reason: why it was not fused, or else why any part of its chain was left as it was.
      exchanged_by: "ours" for a call of this library, with a norm or without, and "xla" otherwise.
      before_norm: whether a norm, or nearly one, was seen to follow it.
      matmuls: how many matmuls run inside the call: the one that is summed, and those that follow.
    """

    source: str
    operand: str
    steps: tuple[str, ...] = ()
    reason: str = ""
    exchanged_by: Literal["ours", "xla"] = "xla"
    before_norm: bool = False
    matmuls: int = 0

    def __str__(self) -> str:
        alone = "all_reduce alone" if self.exchanged_by == "ours" and not self.steps else ""
        inside = f"{self.matmuls} matmuls run inside the call" * bool(self.matmuls)
        outcome = "; ".join(filter(None, (" -> ".join(self.steps), alone, inside, self.reason)))
        return f"{self.source}, {self.operand}: {outcome}"


def _left(c: Collective, findings: Sequence[Finding], scopes: set[str]) -> Site:
    """One of XLA's sums. A helper's line may hold many, so a declined chain is told by scope."""
    own = SCOPE_PATTERN.findall(c.name)
    on_line = [f for f in findings if f.state == "left" and not f.written and f.source == c.source]
    found = [f for f in on_line if f.scope in own] or [f for f in on_line if f.scope not in scopes]
    reasons = "; or ".join(dict.fromkeys(f.reason for f in found))
    reasons = reasons or _UNKNOWN.format(c.name.rpartition("/")[2])
    return Site(c.source, c.type, (), reasons, before_norm=any(f.near for f in found))


@dataclasses.dataclass(frozen=True)
class Report:
    """The sums that became fused calls, and the others. `note` says what could not be checked."""

    fused: tuple[Site, ...]
    missed: tuple[Site, ...]
    note: str = ""

    @classmethod
    def of(
        cls, findings: Sequence[Finding], compiled: Sequence[Collective] = (), note: str = ""
    ) -> "Report":
        """Joins what tracing found to the sums that XLA has in the compiled program."""
        sums = [collective for collective in compiled if collective.is_sum]
        scopes = {s for c in sums for s in SCOPE_PATTERN.findall(c.name)}
        ours = {finding.scope for finding in findings if finding.state == "ours"}
        matmuls = {
            s: c.matmuls for c in compiled if c.matmuls for s in SCOPE_PATTERN.findall(c.name)
        }
        sites = []
        for f in findings:
            if f.state == "ours":
                by_plan = f.scope in scopes
                reason = "; ".join(filter(None, (f.reason, _BY_PLAN * by_plan)))
                by: Literal["ours", "xla"] = "xla" if by_plan else "ours"
                inside = matmuls.get(f.scope, 0)
                sites.append(Site(f.source, f.operand, f.steps, reason, by, f.near, inside))
            elif f.written:
                sites.append(Site(f.source, f.operand, (), f.reason, before_norm=f.near))
        written = {finding.source for finding in findings if finding.written}
        for c in sums:
            listed = c.source in written and _PSUM.search(c.name)
            if not listed and ours.isdisjoint(SCOPE_PATTERN.findall(c.name)):
                sites.append(_left(c, findings, scopes))
        fused = tuple(site for site in sites if site.steps)
        return cls(fused, tuple(site for site in sites if not site.steps), note)

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} of {len(self.fused) + len(self.missed)} sums fused"]
        lines += [f"  fused  {site}" for site in self.fused]
        lines += [f"  missed {site}" for site in self.missed]
        return "\n".join(lines + [self.note] * bool(self.note))
