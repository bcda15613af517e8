"""`fuse`: the fused call for models that are written with `lax.psum` and their own RMSNorm."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, cast

import jax

from jax_custom_ar._fuse._report import Report, Site
from jax_custom_ar._fuse._rewrite import Rewriter
from jax_custom_ar._fuse._run import run
from jax_custom_ar._planner._exchanges import check_strategy

__all__ = ["Fused", "Report", "Site", "fuse"]


class Fused(Protocol):
    """A function that `fuse` returned."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def report(self, *args: Any, **kwargs: Any) -> Report:
        """What a call on these arguments fuses, and why it leaves any other `psum`."""


def _trace(fn: Callable[[], Any]) -> tuple[Any, Callable[[list[Any]], Any]]:
    """The jaxpr of `fn`, and a function that puts values for its outputs into `fn`'s result."""
    found: list[Any] = []

    def traced() -> list[Any]:
        leaves, tree = jax.tree.flatten(fn())
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        found.extend(({i: leaf for i, leaf in enumerate(leaves) if i not in arrays}, tree))
        return list(arrays.values())

    def rebuild(values: list[Any]) -> Any:
        (others, tree), arrays = found, iter(values)
        return tree.unflatten(
            others[i] if i in others else next(arrays) for i in range(tree.num_leaves)
        )

    return jax.make_jaxpr(traced)(), rebuild


def fuse(fn: Callable[..., Any], *, strategy: str = "auto") -> Fused:
    """`fn` with each `psum`, residual add, RMSNorm and FP8 cast replaced by one call.

    Only chains that equal the call up to rounding are replaced, and `.report(*args)` lists them.

    Args:
      fn: a pure function that JAX can trace. It may hold the `shard_map` or `vmap`, or be inside.
      strategy: how the ranks exchange their data; see docs/strategies.md.
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; pass a function")
    rewriter = Rewriter(check_strategy(strategy))

    @functools.wraps(fn, updated=())
    def fused(*args: Any, **kwargs: Any) -> Any:
        # The arguments are closed over, so that `fn` sees flags and strings as they were passed.
        jaxpr, rebuild = _trace(lambda: fn(*args, **kwargs))
        rewritten = rewriter.rewrite(jaxpr)
        if not rewritten.changed:
            return rebuild(jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts))
        return rebuild(run(rewritten.program))

    def report(*args: Any, **kwargs: Any) -> Report:
        leaves, tree = jax.tree.flatten((args, kwargs))
        shapes = {
            i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)
        }
        sites: list[Site] = []

        def study(stand_ins: dict[int, Any]) -> None:
            filled = [stand_ins.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(tree, filled)
            sites.extend(rewriter.rewrite(_trace(lambda: fn(*args, **kwargs))[0]).sites)

        jax.eval_shape(study, shapes)
        return Report(
            tuple(site for site in sites if site.steps),
            tuple(site for site in sites if not site.steps),
        )

    vars(fused)["report"] = report
    return cast(Fused, fused)
