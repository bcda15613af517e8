"""What the rewriter has found out about each sum, some of it only while XLA compiles."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable
from typing import Literal

from jax_custom_ar._call._collective import default_strategy
from jax_custom_ar._fuse._placement import Outcome
from jax_custom_ar._fuse.match._bundles import Bundle
from jax_custom_ar._fuse.match._chain import Chain
from jax_custom_ar._fuse.match._chains import Why
from jax_custom_ar._fuse.match._split import NoSum
from jax_custom_ar._fuse.match._sums import Term
from jax_custom_ar._fuse.report import _sources
from jax_custom_ar._ir._graph import Miss, dtype, shape
from jax_custom_ar._ir._program import PSUMS, Step
from jax_custom_ar._planner._exchanges import Halves

_scopes = itertools.count()
XLA_SCOPE = "/by_xla"  # follows the scope of a call whose strategy is "xla"
SCOPE_PATTERN = re.compile(r"\bfuse_\d+\b")


@dataclasses.dataclass
class Finding:
    """One step that is, or may be, a sum over ranks. With the half "gather" it reads a gather.

    Attributes:
      state: "ours" once a call takes it, "asked" until the partitioner answers, "left" if it is
        left to XLA, and "no sum" if it turns out to be none.
      written: whether it is a `psum`, and is left as one unless a call takes it.
      near: whether a norm, or nearly one, follows it.
      steps: those of its chain, if anything follows the sum there.
      scope: the name under which its call is compiled.
      summed: how many elements a rank gives to that call, once its arrays have been placed.
      halves: which of them its call has, once the arrays have been placed.
      rejoins: whether it has both, with the epilogue between them.
      dimension: the one that they divide.
      totals: how many elements each of that call's sums over rows has. XLA adds the devices' own.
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
    halves: Halves = "both"
    rejoins: bool = False
    dimension: int = 0
    totals: int = 0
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

    @classmethod
    def of_gather(cls, matmul: Step) -> "Finding":
        return dataclasses.replace(cls.of(matmul), state="asked", halves="gather")


class Findings:
    """Those of one call. `label` tells it from the other calls of its program."""

    def __init__(self, by_term: list[list[Finding]], label: str) -> None:
        self._by_term, self.label, self.scope = by_term, label, f"fuse_{next(_scopes)}"
        self.on_answer: Callable[[], None] = lambda: None
        for finding in self.each:
            finding.scope = self.scope

    @classmethod
    def of(cls, bundle: Bundle, label: str, reasons: Callable[[Chain, Step], Why]) -> "Findings":
        def finding(chain: Chain, term: Term, step: Step) -> Finding:
            found = Finding.of(step, *reasons(chain, step))
            found.state, found.of_adapter = "asked" if chain.undecided else "ours", term.is_adapter
            found.steps = chain.in_words(term) if chain.has_epilogue else without_norm
            found.totals = chain.frame[-1] if chain.totals else 0
            return found

        without_norm = ("psum",) * bundle.first.has_norm
        terms = ((chain, term) for chain in bundle.chains for term in chain.terms)
        return cls([[finding(c, term, step) for step in term.steps] for c, term in terms], label)

    def scope_for(self, strategy: str) -> str:
        named = default_strategy() if strategy == "auto" else strategy
        return self.scope + XLA_SCOPE * (named == "xla")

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
                    finding.halves, finding.rejoins = placed[0].halves, bool(placed[0].gathered)
                    finding.dimension = placed[0].scattered or 0
                elif isinstance(outcome, NoSum):
                    finding.state = "no sum"
                else:
                    finding.state, finding.reason = "left", str(outcome)
        self.on_answer()

    def hear_of_gather(self, dimension: int, has_program: bool) -> None:
        for finding in self.each:
            finding.state, finding.dimension = "ours", dimension
            finding.steps = ("row program",) * has_program + ("all_gather",)
        self.on_answer()
