"""Spells out a record, so that a key made from it cannot leave out a field by accident."""

import dataclasses
import functools
from collections.abc import Mapping, Set
from typing import Any

from jax.extend.core import Literal, Var


@functools.singledispatch
def spelled_out(value: Any) -> object:
    """Something whose `repr` is the same in any process, and differs where `value` does.

    It has every field of a dataclass that is not marked `repr=False`, whatever the class prints.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (field.name for field in dataclasses.fields(value) if field.repr)
        return type(value).__name__, [spelled_out(getattr(value, name)) for name in fields]
    if isinstance(value, Mapping):
        return [*map(spelled_out, value.items())]
    if isinstance(value, Set):
        return sorted(repr(spelled_out(item)) for item in value)
    return [*map(spelled_out, value)] if isinstance(value, tuple | list) else value


@spelled_out.register
def _variable(value: Var) -> object:
    return str(value.aval)


@spelled_out.register
def _literal(value: Literal) -> object:
    return str(value.aval), value.val
