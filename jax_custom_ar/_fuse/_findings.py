"""What the rewriter has found out about each sum, some of it only while XLA compiles."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable
from typing import Literal

from jax_custom_ar._fuse._placement import Outcome
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._chains import Why
from jax_custom_ar._fuse.match._split import NoSum
from jax_custom_ar._fuse.report import _sources
from jax_custom_ar._ir._graph import Miss, dtype, shape
from jax_custom_ar._ir._program import PSUMS, Step

_scopes = itertools.count()
XLA_SCOPE = "/by_xla"  # follows the scope of a call whose strategy is "xla"
SCOPE_PATTERN = re.compile(r"\bfuse_\d+\b")


@dataclasses.dataclass
class Finding:
    """One step that is, or may be, a sum over ranks.

    Attributes:
      state: "ours" once a call takes it, "asked" until the partitioner answers, "left" if it is
        left to XLA, and "no sum" if it turns out to be none.
      written: whether it is a `psum`, and is left as one unless a call takes it.
      near: whether a norm, or nearly one, follows it.
      steps: those of its chain, if anything follows the sum there.
      scope: the name under which its call is compiled.
      summed: how many elements a rank gives to that call, once its arrays have been placed.
      scatters: whether they were placed so that the call is a reduce-scatter.
      of_adapter: whether a call would take it only as a part of another sum, and so not list it.
    """

    frames: _sources.Frames
    operand: str
    written: bool
    state: Literal["ours", "asked", "left", "no sum"] = "left"
    steps: tuple[str, ...] = ()
    reason: str = ""
    scope: str = ""
    near: bool = False
    summed: int = 0
    scatters: bool = False
    of_adapter: bool = False

    @property
    def source(self) -> str:
        return _sources.line(self.frames)

    @classmethod
    def of(cls, step: Step, reason: str = "", near: bool = False) -> "Finding":
        total = step.params.get("psum", step).outputs[0]
        operand = f"{dtype(total)}[{','.join(map(str, shape(total)))}]"
        frames = _sources.frames_of(step.eqn.source_info)
        return cls(frames, operand, step.name in PSUMS, reason=reason, near=near)


class Findings:
    """Those of one call. `label` tells it from the other calls of its program."""

    def __init__(self, bundle: Bundle, label: str, reasons: Callable[[Chain, Step], Why]) -> None:
        self.label, self.scope = label, f"fuse_{next(_scopes)}"
        self.on_answer: Callable[[], None] = lambda: None
        terms = [(chain, term) for chain in bundle.chains for term in chain.terms]
        self._by_term = [[Finding.of(step) for step in term.steps] for _, term in terms]
        without_norm = ("psum",) * bundle.first.has_norm
        for (chain, term), found in zip(terms, self._by_term, strict=True):
            for step, finding in zip(term.steps, found, strict=True):
                finding.state = "asked" if chain.undecided else "ours"
                finding.steps = chain.in_words(term) if chain.has_epilogue else without_norm
                finding.of_adapter = term.is_adapter
                (finding.reason, finding.near), finding.scope = reasons(chain, step), self.scope

    @property
    def each(self) -> list[Finding]:
        return [finding for found in self._by_term for finding in found]

    def hear(self, outcome: Outcome) -> None:
        placed = [] if isinstance(outcome, Miss) else outcome
        axes = [a for own in placed for a in own.by_term]
        for index, found in enumerate(self._by_term):
            for finding in found:
                if axes:
                    finding.state = "ours" if axes[index] else "no sum"
                    finding.summed = sum(math.prod(own.block) for own in placed)
                    finding.scatters = placed[0].scattered is not None
                elif isinstance(outcome, NoSum):
                    finding.state = "no sum"
                else:
                    finding.state, finding.reason = "left", str(outcome)
        self.on_answer()
