"""A chain over automatic axes, where only XLA's partitioner knows whether there is a sum.

The program keeps the chain as it was, and passes its results through a placeholder that also takes
the call's operands. Those take no part in sharding propagation, so XLA lays the program out as it
would have. It then says how everything is sharded, and gets either the call or the old results.
What is not chosen is dead code, so a chain that is declined costs nothing.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_custom_ar._base import _config
from jax_custom_ar._call._call import Call
from jax_custom_ar._call._collective import Collective, default_strategy
from jax_custom_ar._call._epilogue import Epilogue
from jax_custom_ar._fuse import _placement
from jax_custom_ar._fuse._asking import Answer, Layouts, Outputs
from jax_custom_ar._fuse._calls import Job
from jax_custom_ar._fuse._placement import Placement
from jax_custom_ar._fuse.match import _split
from jax_custom_ar._ir._graph import Miss
from jax_custom_ar._peers._places import Target
from jax_custom_ar._planner._strategies import MAX_WORLD
from jax_custom_ar._rules import _lowering, _partitioner


@dataclasses.dataclass(frozen=True, eq=False)
class Either:
    """The operands are the old value of each that the bundle has `shown`, and then the call's own.

    Attributes:
      label: tells it from the program's other chains.
      tell: is given the outcome.
      gathered: the places among the call's operands of weights that are gathered beforehand. Each
        comes again, last and as it is stored, to show what it costs.
    """

    job: Job
    outputs: Outputs
    label: str
    tell: Callable[[_placement.Outcome], None] = dataclasses.field(repr=False)
    gathered: tuple[int, ...]

    def decline(self, miss: Miss) -> None:
        self.tell(miss)

    def placed(self, target: Target, layouts: Layouts, results: Layouts) -> list[Placement]:
        job = self.job
        old, end = len(job.bundle.shown), len(layouts) - len(self.gathered)
        stored = dict(zip(self.gathered, layouts[end:], strict=True))
        found = [stored.get(index, layout) for index, layout in enumerate(layouts[old:end])]
        twins = _placement.of_twins(self.outputs, results)
        placed = _placement.place_all(job.bundle, found, layouts[:old], target.free, twins)
        first = placed[0]
        ranks = Collective.read(first.axes, _split.count(first.axes, first.sizes), job.strategy)
        ranks = dataclasses.replace(ranks, halves=first.halves, rejoins=bool(first.gathered))
        rows = sum(math.prod(own.block[:-1]) for own in placed)
        x = jax.ShapeDtypeStruct((rows, first.block[-1]), first.chain.dtype)
        if not placed[1:]:
            x, ranks = (
                x.update(shape=first.block),
                dataclasses.replace(ranks, dimension=first.scattered or 0),
            )
        check_plan(target, ranks, x, first.chain.has_epilogue)
        return placed

    def answer(self, target: Target, layouts: Layouts, results: Layouts) -> Answer:
        try:
            placed = self.placed(target, layouts, results)
        except Miss as miss:
            self.decline(miss)
            return [index for index, _ in self.outputs]
        self.tell(placed)
        return self.blocks(placed)

    def blocks(self, placed: list[Placement]) -> _partitioner.Blocks:
        job, old = self.job, len(self.job.bundle.shown)
        end = old + len(job.bundle.values)

        def on_device(*blocks: jax.Array) -> list[Any]:
            found = _placement.on_device(job, placed, *blocks[old:end])
            return [found[index] for index, _ in self.outputs]

        taken = [*[None] * old, *_placement.of_values(placed), *[None] * len(self.gathered)]
        given = _placement.of_results(placed)
        return _partitioner.Blocks(on_device, taken, [given[index] for index, _ in self.outputs])

    def identity(self, target: Target) -> object:
        return self, settings(target, self.job.strategy)


def settings(target: Target, strategy: str) -> object:
    """All that a call's plan depends on, beside the call."""
    return default_strategy(), _config.disabled(), _possible_places(target, strategy)


def check_plan(target: Target, collective: Collective, rows: Any, has_epilogue: bool) -> None:
    """Raises if `auto` would give XLA the exchange of a call on `rows`."""
    if not collective.is_auto:
        return
    x = {"x": rows}
    call = Call(collective=collective, epilogue=Epilogue() if has_epilogue else None).of(x)
    plan = target.on_each_device().on_gpus(call, x)
    if target.gpu:
        _lowering.warn(plan)
    if not (plan.ours or (target.overlaps and target.on_each_device().aside(call, x, True))):
        raise Miss(plan.reason)


def _possible_places(target: Target, strategy: str) -> list[object]:
    """Connects each group that the sum could be over, if the program may come from the cache.

    XLA does not call back for such a program, and the key must cover what its plan rested on.
    """
    if not (target.gpu and jax.config.jax_compilation_cache_dir):  # type: ignore[attr-defined]
        return []
    sizes, manual = target.free, target.on_each_device()
    axes = [axis for axis, size in sizes.items() if size > 1]
    subsets = (s for n in range(len(axes)) for s in itertools.combinations(axes, n + 1))
    x = {"x": jax.ShapeDtypeStruct((1,), jnp.float32)}
    return [
        manual.place(Call(collective=Collective.read(subset, world, strategy)), x)
        for subset in subsets
        if (world := _split.count(subset, sizes)) <= MAX_WORLD
    ]
