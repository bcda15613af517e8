"""Joins what the rewriter found to the collectives of the compiled program."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jax_custom_ar._fuse._compiled import SUMS, Collective
from jax_custom_ar._fuse._findings import Finding
from jax_custom_ar._fuse.report import _exchanges, _sources
from jax_custom_ar._fuse.report._exchanges import Exchanged
from jax_custom_ar._fuse.report._plans import Links
from jax_custom_ar._fuse.report._records import Report, Site
from jax_custom_ar._fuse.report._traced import Outline, is_backward

_PSUM = re.compile(r"\bpsum\w*$")
_WRITTEN = re.compile(r"all_gather|(ragged_)?all_to_all|ppermute|pbroadcast|psend")
_BY_PLAN = "the plan gives this message to XLA"
_UNKNOWN = "it comes from {}, which is no psum, and no matmul or look-up before a norm"
_UNSEEN = "it is a psum that JAX or a call of ours adds after fuse has read the program"
_NO_GATHER = "fuse takes only the gather of rows that a matmul reads, or that a call has scattered"
_ON_CPUS = "Compiled for CPUs. For GPUs, XLA may turn some of its all-reduces into reduce-scatters."
_WIDENED = "Some bytes may be too high: for CPUs, XLA exchanges narrow floats as wider ones."
_FIGURES = ("kind", "axes", "ranks", "nbytes", "backward", "recomputed", "within", "exchange")


def _joined(reasons: Iterable[str], between: str = "; ") -> str:
    return between.join(dict.fromkeys(filter(None, reasons)))


def _by_plan(reason: str) -> str:
    return f"{_BY_PLAN}: {reason}" if reason else f"{_BY_PLAN}; explain says why"


def _why_no_sum(c: Collective) -> str:
    """Why XLA does a collective that is no sum."""
    why = _NO_GATHER if c.operation == "all-gather" else f"this library has no {c.operation}"
    if c.answered:
        return "fuse gathers the norms' weights ahead of its calls"
    if _WRITTEN.match(c.primitive):
        return f"the program has its own {c.primitive}; {why}"
    named = c.primitive and not c.primitive.startswith("fused_or_not")
    return f"the partitioner adds it{f' for {c.primitive}' if named else ''}; {why}"


def _is_xlas_sum(e: Exchanged) -> bool:
    return e.collective.operation in SUMS and not e.exchange


class _Join:
    """`sites` has each of the compiled program's collectives."""

    def __init__(
        self, findings: Sequence[Finding], outline: Outline, each: list[Exchanged]
    ) -> None:
        self._findings, self._outline = findings, outline
        self._ours = collections.defaultdict(list)
        self._by_frame = collections.defaultdict(list)
        for finding in findings:
            self._by_frame[finding.frames[:1]].append(finding)
            if finding.state == "ours":
                self._ours[finding.scope].append(finding)
        self._summed = {s for e in each if _is_xlas_sum(e) for s in e.collective.scopes}
        self.sites = [(e, self._site(e)) for e in each]

    def _on_line(self, c: Collective) -> list[Finding]:
        """Those on its line, and if there are such, those that got there by the same calls."""
        found = [f for f in self._by_frame[c.frames[:1]] if _sources.same_place(f.frames, c.frames)]
        return [f for f in found if f.frames == c.frames[: len(f.frames)]] or found

    def _written(self, c: Collective) -> list[Finding]:
        """The `psum`s that it may be."""
        return [f for f in self._on_line(c) if f.written] if _PSUM.search(c.name) else []

    def _left(self, c: Collective) -> list[Finding]:
        """A helper's line may hold many of XLA's sums, so a declined chain is told by scope."""
        if written := [f for f in self._written(c) if f.state != "ours"]:
            return [f for f in written if f.operand == c.type] or written
        on_line = [f for f in self._on_line(c) if f.state == "left" and not f.written]
        own = [f for f in on_line if f.scope in c.scopes]
        return own or [f for f in on_line if f.scope not in self._summed]

    def _site(self, e: Exchanged) -> Site:
        c, steps, found = e.collective, tuple[str, ...](), list[Finding]()
        if e.of_a_call:
            found = [f for scope in c.scopes for f in self._ours.get(scope, ())]
            if c.operation in SUMS or any(f.halves == "gather" for f in found):
                steps = max((f.steps for f in found), key=len, default=())
                reasons = [f.reason for f in found]
            else:
                reasons = ["it gathers the norm of rows that a call has scattered"] * bool(found)
            reasons += ["the program or its derivative makes the call"] * (not c.scopes)
            reason = _joined([*reasons, "" if e.exchange else _by_plan(e.why_xla)])
        elif c.operation in SUMS:
            found = self._left(c)
            reason = e.why_xla or _joined((f.reason for f in found), "; or ")
            unknown = _UNKNOWN.format(c.primitive or "the partitioner")
            reason = reason or (_UNSEEN if _PSUM.search(c.name) else unknown)
        else:
            reason = _why_no_sum(c)
        return Site(
            source=_sources.line(c.frames),
            operand=c.type,
            steps=steps,
            reason=reason,
            exchanged_by="ours" if e.exchange else "xla",
            before_norm=c.operation in SUMS and any(f.near for f in found),
            matmuls=c.matmuls,
            kind=c.operation,
            axes=e.axes,
            ranks=c.world or None,
            nbytes=c.nbytes if c.world or c.operation != "reduce-scatter" else None,
            count=c.runs.times,
            within=" and ".join(sorted(c.runs.within)),
            backward=is_backward(c.name),
            recomputed="rematted_computation" in c.name,
            exchange=e.exchange,
            projected_saving_us=None if e.saving_us is None else e.saving_us * c.runs.times,
        )

    def _of_call(self, f: Finding, absent: int | None) -> Site:
        """A sum that a call has taken."""
        in_scope = [(e, site) for e, site in self.sites if f.scope in e.collective.scopes]
        calls = [(e, site) for e, site in in_scope if e.of_a_call]
        sums = [[(e, s) for e, s in own if s.kind in SUMS] for own in (calls, in_scope)]
        own = sums[0] or calls or sums[1]
        site = Site(f.source, f.operand, f.steps, f.reason, "ours", f.near, count=absent)
        if own:
            site = _with_figures(site, [compiled for _, compiled in own], 1)
            reasons = [_by_plan(e.why_xla) for e, _ in own if not e.exchange]
            site = dataclasses.replace(site, matmuls=max(s.matmuls for _, s in own))
        else:
            requests = (call.request for call in self._outline.calls if f.scope in call.scopes)
            plans = (Links.of(request.world or 1).plan(request) for request in requests)
            reasons = [_by_plan(plan.reason) for plan in plans if not plan.ours]
        if not reasons:
            return site
        return dataclasses.replace(site, exchanged_by="xla", reason=_joined([f.reason, *reasons]))

    def sums(self, absent: int | None) -> list[Site]:
        """Each sum of the traced program, and the partitioner's own.

        Args:
          absent: the count of one that has no collective.
        """
        psums = collections.defaultdict(list)
        others = []
        for e, site in self.sites:
            c = e.collective
            if not _is_xlas_sum(e) or not self._ours.keys().isdisjoint(c.scopes):
                continue
            if not self._written(c):
                others.append(site)
                continue
            alike = self._left(c)
            for finding in alike:
                psums[id(finding)].append((site, len(alike)))
        found = []
        for f in (f for f in self._findings if f.halves != "gather"):
            if f.state == "ours":
                found += [self._of_call(f, absent)] * (not f.of_adapter)
            elif f.written:
                site = Site(f.source, f.operand, (), f.reason, before_norm=f.near, count=absent)
                own = psums[id(f)]
                found.append(_with_figures(site, [s for s, _ in own], own[0][1]) if own else site)
        return found + others


def _with_figures(site: Site, compiled: Sequence[Site], alike: int) -> Site:
    """`site` with the figures on which its collectives agree.

    Args:
      alike: how many sums have become those collectives, and cannot be told apart.
    """
    figures: dict[str, Any] = {"count": None, "projected_saving_us": None}
    for name in (*_FIGURES, "source"):
        if len(values := {getattr(own, name) for own in compiled}) == 1:
            figures[name] = values.pop()
    counts = [own.count or 0 for own in compiled]
    if alike == 1 or (len({*counts}) == 1 and len(counts) % alike == 0):
        figures["count"] = sum(counts) // alike
    savings = [own.projected_saving_us for own in compiled if own.projected_saving_us is not None]
    if len(savings) == len(compiled):
        figures["projected_saving_us"] = sum(savings) / alike
    figures["within"] = _joined((own.within for own in compiled), " and ")
    figures["source"] = _sources.own_line([site.source]) or figures.get("source") or site.source
    return dataclasses.replace(site, **figures)


def _assumptions(each: Sequence[Exchanged], outline: Outline) -> list[str]:
    planned = (e for e in each if e.of_a_call or e.collective.operation in SUMS)
    found = sorted({str(e.links) for e in planned if e.links})
    found += [_ON_CPUS] * (outline.on_cpus and any(map(_is_xlas_sum, each)))
    found += [_WIDENED] * any(e.collective.may_be_widened for e in each)
    if within := sorted({place for e in each for place in e.collective.runs.within}):
        found.append(f"The totals count one pass through {' or '.join(within)}.")
    return found


def report_of(
    findings: Sequence[Finding],
    outline: Outline,
    compiled: Sequence[Collective] | None,
    note: str = "",
) -> Report:
    """`compiled` is None for a program that could not be compiled."""
    each = _exchanges.on_gpus(compiled or (), outline, findings)
    join = _Join(findings, outline, each)
    sums = join.sums(None if compiled is None else 0)
    return Report(
        fused=tuple(site for site in sums if site.steps),
        missed=tuple(site for site in sums if not site.steps),
        note=note,
        collectives=tuple(site for _, site in join.sites),
        assumptions=tuple(_assumptions(each, outline)),
    )
