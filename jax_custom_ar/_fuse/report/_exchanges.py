"""What each compiled collective is on GPUs: a kernel of ours, or one of XLA's.

Off GPUs a call runs as XLA's collectives, and not always as those of its own kind: an exact sum is
an all-gather there. So each is traced back to its call, and planned for the group's links.
"""

import dataclasses
import re
from collections.abc import Sequence

from jax_custom_ar._base._axes import Axes
from jax_custom_ar._call._collective import Collective as Ranks
from jax_custom_ar._fuse._compiled import BY_HALVES, Collective
from jax_custom_ar._fuse._findings import Finding
from jax_custom_ar._fuse.report import _groups, _sources
from jax_custom_ar._fuse.report._hlo import Array
from jax_custom_ar._fuse.report._plans import Links, resized
from jax_custom_ar._fuse.report._traced import Outline, TracedCall, is_backward
from jax_custom_ar._planner._exchanges import Halves
from jax_custom_ar._planner._strategies import Request

_HALVES: dict[str, Halves] = {
    "all-reduce": "both",
    "reduce-scatter": "scatter",
    "all-gather": "gather",
}
_IN_A_CALL = re.compile(r"psum|all_gather|reduce_scatter")


@dataclasses.dataclass(frozen=True)
class Exchanged:
    """A collective as GPUs would run it.

    Attributes:
      of_a_call: whether it is the exchange of a call of ours, whoever does that.
      exchange: that of our kernel, or nothing if XLA does it.
      why_xla: why a call leaves it to XLA, if that is known.
      saving_us: projected, for one run.
    """

    collective: Collective
    axes: Axes
    links: Links | None
    of_a_call: bool = False
    exchange: str = ""
    why_xla: str = ""
    saving_us: float | None = 0.0


def _bare_request(c: Collective, halves: Halves, epilogue: bool) -> Request:
    return Request(world=c.world, halves=halves, shard_residual=halves != "both", epilogue=epilogue)


def _of_kernel(c: Collective, outline: Outline) -> Exchanged:
    assert c.kernel is not None
    groups = _groups.with_key(c.kernel.group, outline.meshes)
    axes, exchange = _groups.axes_of(groups, outline.meshes), c.kernel.exchange
    if c.kernel.group.startswith("vmap"):  # Its ranks are on one GPU, and have no link.
        return Exchanged(c, axes, None, True, exchange, saving_us=None)
    links = Links.of(c.world, groups)
    request = _bare_request(c, _HALVES[c.operation], c.kernel.has_epilogue)
    request = dataclasses.replace(request, shard_residual=c.kernel.has_owners)
    saving = links.saving_us(exchange, resized(request, c.results[0]))
    return Exchanged(c, axes, links, True, exchange, saving_us=saving)


def _answered_call(c: Collective, axes: Axes, finding: Finding | None, strategy: str) -> TracedCall:
    """A call that was made while XLA compiled, which the traced program therefore lacks."""
    ranks, halves = Ranks.read(axes, c.world, strategy), _HALVES[c.operation]
    size, rejoins = c.size // c.world, bool(finding and finding.rejoins)
    if finding and (rejoins or (c.operation == "all-gather" and size == finding.summed)):
        halves, size = finding.halves, finding.summed
    has_norm = bool(finding and finding.steps[1:])
    named = has_norm and finding is not None and "row program" not in finding.steps
    ranks = ranks if named and halves == "both" and not rejoins else ranks.lossless()
    request = dataclasses.replace(
        _bare_request(c, halves, has_norm),
        shard_residual=rejoins or halves != "both",
        strategy=ranks.strategy,
        default_strategy=ranks.default_strategy,
    )
    return TracedCall(request, axes, size, c.results[0].dtype, finding.dimension if finding else 0)


def _traced_call(c: Collective, axes: Axes, outline: Outline) -> TracedCall | None:
    """The call on the collective's line that it fits best."""
    place = {*c.scopes}, _sources.line(c.frames), is_backward(c.name), c.world
    calls = [
        call
        for call in outline.calls
        if ({*call.scopes}, call.line, call.backward, call.request.world) == place
        and {*axes} <= {*call.axes}
        and (call.request.halves != "gather" or c.operation == "all-gather")
    ]

    def misfit(call: TracedCall) -> tuple[bool, bool]:
        sizes = call.size, call.size * c.world, call.size // c.world
        return c.size not in sizes, BY_HALVES[call.request.halves] != c.operation

    return min(calls, key=misfit, default=None)


def _as_the_call(c: Collective, call: TracedCall) -> Collective | None:
    """The call's own exchange, or None for a collective that is only the second half of that."""
    request, result = call.request, c.results[0]
    operation, shape = BY_HALVES[request.halves], [*result.shape]
    if operation == c.operation == "all-gather" and shape[call.dimension + 1 :]:
        stacked = shape[0] == c.world  # The shares are gathered along a dimension of their own.
        shape[call.dimension + 1] *= shape[0] if stacked else 1
        shape = shape[stacked:]
    elif operation == c.operation:
        return c
    elif c.operation == "reduce-scatter":  # of a sharded residual
        shape[call.dimension] *= c.world
    elif c.operation == "all-gather":
        if request.halves == "both" and request.shard_residual and c.size != call.size * c.world:
            return None
        shape = shape[1:] if shape[0] == c.world else [c.size // c.world]
    if operation == "reduce-scatter":
        divides = call.dimension < len(shape) and shape[call.dimension] % c.world == 0
        shape = shape if divides else [Array("", (*shape,)).size]
        shape[call.dimension * divides] //= c.world
    dtype = call.dtype if request.named == "fp8_wire" else result.dtype  # It is gathered widened.
    return dataclasses.replace(c, operation=operation, results=(Array(dtype, (*shape,)),))


def _of_xla(c: Collective, outline: Outline, finding: Finding | None) -> Exchanged | None:
    axes = _groups.axes_of(c.groups, outline.meshes)
    if c.operation not in _HALVES or c.world < 2:
        return Exchanged(c, axes, None)
    links, call = Links.of(c.world, c.groups), None
    if finding and c.operation == "all-reduce" and c.size == finding.totals and not c.marked:
        return Exchanged(c, axes, links, why_xla="it adds up the devices' sums over their rows")
    if c.marked or _IN_A_CALL.match(c.primitive):
        call = _traced_call(c, axes, outline)
    if call is None and (c.marked or (c.answered and finding)):
        call = _answered_call(c, axes, finding, outline.strategy)
    if call is None:
        return Exchanged(c, axes, links)
    own = _as_the_call(c, call)
    request = resized(call.request, own.results[0]) if own else call.request
    plan = links.plan(request)
    if not (c.marked or (c.answered and plan.ours and not outline.has_kernels)):
        return Exchanged(c, axes, links, True, why_xla="" if plan.ours else plan.reason)
    if own is None:
        return None
    # Lowering has had the last word, and it planned for the call as it was traced.
    exchange = (plan if plan.ours else links.plan(call.request)).exchange
    return Exchanged(own, axes, links, True, exchange, saving_us=links.saving_us(exchange, request))


def on_gpus(
    compiled: Sequence[Collective], outline: Outline, findings: Sequence[Finding]
) -> list[Exchanged]:
    # Where chains share a call, the longest says whether that has a norm.
    ours = sorted((f for f in findings if f.state == "ours"), key=lambda f: len(f.steps))
    by_scope = {finding.scope: finding for finding in ours}

    def exchanged(c: Collective) -> Exchanged | None:
        finding = next(filter(None, map(by_scope.get, c.scopes)), None)
        return _of_kernel(c, outline) if c.kernel else _of_xla(c, outline, finding)

    return [*filter(None, map(exchanged, compiled))]
