"""`fuse`: the fused call for models that know nothing of this library."""

import dataclasses
import functools
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import jax
import numpy as np

from jax_custom_ar._base import _compat, _config
from jax_custom_ar._base._errors import NothingFusedWarning
from jax_custom_ar._fuse import _compiled, _stateful
from jax_custom_ar._fuse._derived import fused_later
from jax_custom_ar._fuse._rewrite import Rewriter, Rewritten
from jax_custom_ar._fuse.overlap import only_listing, run_overlapped
from jax_custom_ar._fuse.report._records import Report, Site
from jax_custom_ar._fuse.report._sites import report_of
from jax_custom_ar._fuse.report._traced import Outline
from jax_custom_ar._ir._tracing import trace
from jax_custom_ar._peers import _places
from jax_custom_ar._planner._exchanges import check_strategy
from jax_custom_ar._rules._stand_in import stand_in

__all__ = ["Fused", "Report", "Site", "fuse"]

_REASONS_SHOWN = 3
_DISABLED = "JAX_CUSTOM_AR_DISABLE is set, so the program is left as it is."

_Flat = Callable[..., Sequence[Any]]


class Fused(Protocol):
    """A function that `fuse` returned. That of a jitted function has its methods too."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """Each collective of a call on these arguments under `jit`, and what became of it."""


def _warn_if_unchanged(name: str, rewritten: Rewritten) -> None:
    """Warns now, or once the last chain that had a call has been declined."""
    findings, warned = rewritten.findings, False

    def check() -> None:
        nonlocal warned
        if warned or any(f.state in ("ours", "asked") for f in findings):
            return
        known = [f for f in findings if f.state == "left" and (f.scope or f.near or f.written)]
        reasons = [*dict.fromkeys(f"{f.source}: {f.reason}" for f in known)][:_REASONS_SHOWN]
        why = (
            "; ".join(reasons)
            or "it has no psum, and no matmul that is split over devices before a norm"
        )
        warned = True
        message = f"fuse found nothing to fuse in {name}: {why}. Its .report(*args) lists every sum"
        warnings.warn(message, NothingFusedWarning, stacklevel=4)

    for chain in rewritten.chains:
        chain.on_answer = check
    check()


def _typed_as(jaxpr: Any, rewritten: Rewritten, *args: Any) -> list[Any]:
    """The rewritten program's results, which are weakly typed where those of `jaxpr` are."""
    pairs = zip(run_overlapped(rewritten.program, *args), jaxpr.out_avals, strict=True)
    return [
        _compat.with_weak_type(x, t.weak_type) if hasattr(t, "weak_type") else x for x, t in pairs
    ]


def _program(jaxpr: Any, rewriter: Rewriter) -> tuple[_Flat, Rewritten]:
    """What runs in the place of `jaxpr`, as a function of its constants."""

    def original(*consts: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts)

    def again(call: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        derived, consts, rebuild = trace(call)
        return rebuild([*_program(derived, rewriter)[0](*consts)])

    rewritten = rewriter.rewrite(jaxpr)
    if not rewritten.chains:
        return original, rewritten
    differentiable = functools.partial(fused_later, again, original)
    program = functools.partial(_typed_as, jaxpr, rewritten)
    return stand_in(program, original, differentiable, rewritten.decline), rewritten


def _fused(
    fn: Callable[..., Any], strategy: str, found: list[Rewritten] | None = None
) -> Callable[..., Any]:
    """With `found`, each trace is added to that, and it neither warns nor updates NNX objects."""
    if jitted := _compat.jit_like(fn, lambda inner: _fused(inner, strategy, found)):
        return jitted
    # A report's program must not come from the cache, or the partitioner would not be heard.
    salt = "" if found is None else uuid.uuid4().hex
    rewriter = Rewriter(strategy, salt)

    def rewritten_call(call: Callable[[], Any], given: Any) -> Any:
        jaxpr, consts, rebuild = trace(call, given)
        program, rewritten = _program(jaxpr, rewriter)
        if found is None:
            _warn_if_unchanged(getattr(fn, "__name__", type(fn).__name__), rewritten)
        else:
            found.append(rewritten)
        return rebuild([*program(*consts)])

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        if _config.disabled():
            return fn(*args, **kwargs)
        # The arguments are closed over, so that `fn` sees flags and strings as they were passed.
        return _stateful.call(rewritten_call, fn, args, kwargs, updates=found is None)

    return fused


def _report(fn: Callable[..., Any], strategy: str, /, *args: Any, **kwargs: Any) -> Report:
    if _config.disabled():
        return Report((), (), _DISABLED)
    leaves, tree = jax.tree.flatten((args, kwargs))
    kinds = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}
    found: list[Rewritten] = []

    def study(stand_ins: dict[int, Any]) -> list[Any]:
        args, kwargs = jax.tree.unflatten(
            tree, [stand_ins.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        result = _fused(fn, strategy, found)(*args, **kwargs)
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

    traced = jax.jit(study).trace(arrays)
    findings, outline = found[-1].findings, Outline.of(traced.jaxpr, arrays.values(), strategy)
    if not _compat.is_eager():
        note = "Not compiled, because it is inside a transformation."
        return report_of(findings, outline, None, note)
    # One process may ask alone, so nothing is connected.
    with (
        _places.settings_as((_places.settings()[0], False)),
        _compat.writing_no_cache(),
        only_listing() as hidden,
    ):
        try:
            compiled = _compiled.each_collective(traced.lower(), outline.on_cpus)
        except (ValueError, RuntimeError) as error:  # as for a mesh that has no devices
            return report_of(findings, outline, None, f"Not compiled: {error}")
    return dataclasses.replace(report_of(findings, outline, compiled), hidden=tuple(hidden))


def fuse(fn: Callable[..., Any], *, strategy: str = "auto") -> Fused:
    """`fn` with each all-reduce, residual add, norm and FP8 cast replaced by one call.

    The all-reduce may be a `psum`, or left to the partitioner. Only chains that equal the call up
    to rounding are replaced, and `.report(*args)` lists them.

    Args:
      fn: a function that JAX can trace. A jitted one stays so, with all its options.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function")
    fused = _fused(fn, check_strategy(strategy))
    vars(fused)["report"] = functools.partial(_report, fn, strategy)
    return cast(Fused, fused)
