"""Has XLA run `_next_weights` on the programs that ask for it.

XLA's hook serves a whole process, and fails any program that is over protobuf's 2 GiB, as one that
captures its weights can be. So it is in place only while a small program that has asked compiles.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

from jax.extend import xla
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_custom_ar._base import _compat, _native
from jax_custom_ar._rules import _next_weights

_NAME = f"{_native.TARGET}.prefetches"
_STAGE = xla.PipelineStage.POST_SCHEDULER
_MOST_CONSTANT_VALUES = 1 << 26  # 1 GiB in the widest dtype

_lock = threading.Lock()
_holders = 0


def ask(ctx: mlir.LoweringRuleContext) -> None:
    """For the program that is being lowered."""
    _watch_compilations()
    ctx.module_context.module.operation.attributes[_NAME] = ir.BoolAttr.get(True)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Meanwhile every program goes through the pass. Several threads may hold it at once."""
    global _holders
    platform = _native.platform.lower()
    with _lock:
        if not _holders:
            xla.register_hlo_module_transformation(
                _next_weights.link, name=_NAME, stage=_STAGE, platforms=platform
            )
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                xla.clear_hlo_module_transformation(_NAME, _STAGE, platform)


def _constant_values(module: ir.Module) -> int:
    sizes = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.constant":
            sizes.append(math.prod(op.result.type.shape))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return sum(sizes)


def _held_if_asked(module: ir.Module, _: object) -> contextlib.AbstractContextManager[None]:
    asked = _NAME in module.operation.attributes
    small = asked and _constant_values(module) <= _MOST_CONSTANT_VALUES
    return held() if small else contextlib.nullcontext()


@functools.cache
def _watch_compilations() -> None:
    _compat.around_compiling(_held_if_asked)
