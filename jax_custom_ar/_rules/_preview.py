"""The kernels of a lowered program, for a GPU that need not be at hand."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_custom_ar._base import _native
from jax_custom_ar._peers._setup import UNICAST_PROOFS
from jax_custom_ar._planner._strategies import DEFAULT_WORKSPACE_BYTES

# In the order of `Element` in ffi/binding/buffers.h, whose last stands for all others.
_ELEMENTS = ("bf16", "f16", "f32", "i32", "ui32", "f8E4M3FN", "f8E8M0FNU", "f4E2M1FN", "i8", "i1")


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU's compute capability, as 10 * major + minor, and its multiprocessors."""

    architecture: int
    multiprocessors: int


def _buffer(value: Any) -> tuple[int, int]:
    element = str(value.type.element_type)
    index = _ELEMENTS.index(element) if element in _ELEMENTS else len(_ELEMENTS)
    return index, math.prod(value.type.shape)


def _sources(call: Any, card: Card) -> Iterator[str]:
    attributes = {named.name: named.attr.value for named in call.attributes["mhlo.backend_config"]}
    starts = call.attributes["call_target_name"].value == _native.START_TARGET
    operands, results = ([*side][: len(side) - starts] for side in (call.operands, call.results))
    buffers = [*map(_buffer, operands), *map(_buffer, results)]
    place = card.architecture, card.multiprocessors, DEFAULT_WORKSPACE_BYTES
    yield from _native.module.sources_of(attributes, buffers, len(operands), *place, starts)
    world, stacked = attributes.get("world", 1), attributes.get("ranks", 1) > 1
    for exchange in UNICAST_PROOFS if world > 1 else ():
        yield from _native.module.proof_sources(world, stacked, exchange, *place)


def kernel_sources(program: str, card: Card) -> list[str]:
    """Those of the calls in the program's text, and of the tests that `connect` makes for them."""
    sources: list[str] = []

    def visit(op: Any) -> Any:
        target = op.attributes.get("call_target_name")
        if target is not None and target.value in (_native.TARGET, _native.START_TARGET):
            sources.extend(_sources(op, card))
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        ir.Module.parse(program).operation.walk(visit)
    return [*dict.fromkeys(sources)]
