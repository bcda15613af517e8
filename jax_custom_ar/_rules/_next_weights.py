"""A pass over a scheduled program, which tells calls the weight of the product that runs next.

Only then is it known what follows a call and how that weight is laid out, so the new operand never
costs a copy. The kernel does not read its values, and so no result depends on this pass.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jax_custom_ar._base import _native
from jax_custom_ar._planner._products import FEWEST_BYTES
from jax_custom_ar._rules import _scheduled
from jax_custom_ar._rules._scheduled import local

# In the attributes of a call whose last operand holds the weight's place.
_HAS_PLACE = re.compile(rb' operands = "[^"]* prefetch"')

_VIEWS = ("get-tuple-element", "bitcast")
_NO_KERNEL = (*_VIEWS, "parameter", "constant", "tuple", "partition-id")
_READ_A_PART = ("slice", "dynamic-slice", "dynamic-update-slice", "gather", "scatter")
_KERNELS_AHEAD = 2  # A cast or a pad may come first.
# By xla.PrimitiveType: int8, float16, float32, bfloat16 and float8_e4m3fn.
_ITEM_BYTES = {2: 1, 10: 2, 11: 4, 16: 2, 20: 1}


def _bytes(instruction: Any) -> int:
    """0 for a tuple, and for a dtype that the handler does not know."""
    shape = instruction.shape
    return _ITEM_BYTES.get(shape.element_type, 0) * math.prod(shape.dimensions)


def _reads_operands_whole(instruction: Any, computations: dict[int, Any]) -> bool:
    if instruction.opcode != "fusion":
        return instruction.opcode == "dot" or instruction.custom_call_target.startswith(b"__cublas")
    inside = computations[instruction.called_computation_ids[0]].instructions
    return all(
        _reads_operands_whole(i, computations)
        if i.opcode == "fusion"
        else i.opcode not in _READ_A_PART
        for i in inside
    )


def _views_of_parameter(operand_id: int, by_id: dict[int, Any]) -> list[int]:
    """The ids that lead from an operand back to a parameter, if only views lie between."""
    path = [local(operand_id)]
    while by_id[path[-1]].opcode in _VIEWS:
        path.append(local(by_id[path[-1]].operand_ids[0]))
    pinned = any(by_id[i].control_predecessor_ids for i in path)
    return path if by_id[path[-1]].opcode == "parameter" and not pinned else []


def _next_weight(
    later: Iterator[Any], by_id: dict[int, Any], computations: dict[int, Any]
) -> int | None:
    kernels = (i for i in later if i.opcode not in _NO_KERNEL)
    for kernel in itertools.islice(kernels, _KERNELS_AHEAD):
        if not _reads_operands_whole(kernel, computations):
            break
        stored = [i for i in kernel.operand_ids if _views_of_parameter(i, by_id)]
        sizes = {i: _bytes(by_id[local(i)]) for i in stored}
        if max(sizes.values(), default=0) >= FEWEST_BYTES:
            return max(sizes, key=sizes.__getitem__)
    return None


def _places(order: Sequence[int], needs: dict[int, list[int]]) -> dict[int, int]:
    """Each id's place in `order`, once what a call needs has moved ahead of that call."""
    moved = dict.fromkeys(i for own in order for i in (*reversed(needs.get(own, ())), own))
    return {own: place for place, own in enumerate(moved)}


def _link_in(computation: Any, schedule: Any, computations: dict[int, Any]) -> bool:
    by_id = {local(i.id): i for i in computation.instructions}
    order, needs = [*map(local, schedule)], {}
    for place, own in enumerate(order):
        call = by_id[own]
        ours = call.custom_call_target == _native.TARGET.encode()
        if not ours or not _HAS_PLACE.search(call.backend_config):
            continue
        later = (by_id[order[i]] for i in range(place + 1, len(order)))
        if (weight := _next_weight(later, by_id, computations)) is not None:
            call.operand_ids[-1] = weight
            call.operand_shapes_with_layout[-1].CopyFrom(by_id[local(weight)].shape)
            needs[own] = _views_of_parameter(weight, by_id)
    if needs:
        scheduled, listed = _places(order, needs), _places([*by_id], needs)
        schedule.sort(key=lambda i: scheduled[local(i)])
        computation.instructions.sort(key=lambda i: listed[local(i.id)])
    return bool(needs)


def link(serialized: bytes) -> bytes | None:
    """The program with each call's weight in its place, or None if nothing changes."""
    if not _HAS_PLACE.search(serialized):  # XLA also shows it each trial of its autotuner.
        return None
    module = _scheduled.Module.FromString(serialized)
    computations = {computation.id: computation for computation in module.computations}
    changed = [
        _link_in(computations[entry.computation_id], entry.sequence.instruction_ids, computations)
        for entry in module.schedule.entries
    ]
    return module.SerializeToString() if any(changed) else None
