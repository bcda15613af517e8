"""Refuses to compile a program in which XLA could run two exchanges at once on one workspace."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import empty_pb2, unknown_fields
from jax.extend.mlir import ir

from jax_custom_ar._base import _compat, _native

_OPTION = "xla_gpu_command_buffer_scheduling_mode"
_MODES = {"0": "SERIALIZE", "1": "CONCURRENT", "2": "LHS", "3": "CONCURRENT_REGIONS"}
_IN_TURN = ("SERIALIZE", "LHS")
# The fields that lead from a CompileOptionsProto to its build options, debug options and that mode.
_FIELDS = (3, 3, 404)
_OTHER_STREAM = re.compile(rf"\b({'|'.join(_compat.OTHER_STREAMS)}) =")
# An exchange between ranks, or a placeholder that XLA's partitioner may turn into one.
_EXCHANGE = re.compile(rf'@{_native.TARGET}(\.partitioned\(|\(.*\bgroup = "[^"])')
_CALLEE = re.compile(r'\bcall @("[^"]*"|[\w$.]+)')


def _mode(options: Any) -> tuple[str, str]:
    """The scheduling mode as XLA has read it, and where it comes from."""
    if _OPTION in (overrides := dict(options.env_option_overrides)):
        given = overrides[_OPTION]
        given = str(int(given) if isinstance(given, bool) else given)
        return _MODES.get(given, given), "compiler_options"
    value = options.SerializeAsString()
    for number in _FIELDS:
        fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(value or b""))
        value = next((field.data for field in fields if field.field_number == number), 0)
    return _MODES.get(str(value), str(value)), "XLA_FLAGS"


def _text(op: Any) -> str:
    return op.operation.get_asm(large_elements_limit=0, use_local_scope=True)


def _exchanges_on_other_streams(module: ir.Module) -> bool:
    functions, seen, moved = ir.SymbolTable(module.operation), set[str](), []

    def visit(op: Any) -> Any:
        asked = op.attributes.get("mhlo.frontend_attributes")
        if asked is not None and _OTHER_STREAM.search(str(asked)):
            moved.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    while moved:
        text = _text(moved.pop())
        if _EXCHANGE.search(text):
            return True
        callees = {name.strip('"') for name in _CALLEE.findall(text)} - seen
        seen |= callees
        moved += [functions[name] for name in callees]
    return False


@contextlib.contextmanager
def _checked(module: ir.Module, options: Any) -> Iterator[None]:
    text = _text(module)
    if _EXCHANGE.search(text):
        mode, where = _mode(options)
        if mode not in _IN_TURN:
            raise ValueError(
                f"{where} sets {_OPTION}={mode}, which lets two all-reduces run at once on one "
                "workspace; use LHS or SERIALIZE"
            )
        if _OTHER_STREAM.search(text) and _exchanges_on_other_streams(module):
            raise ValueError(
                "this program puts an exchange of jax_custom_ar on another stream, where it could "
                "meet a second one on the same workspace; move it out of compute_on, or use "
                "strategy='xla' there"
            )
    yield


def watch() -> None:
    """From now on every program is checked, be it traced, exported or cached."""
    _compat.around_compiling(_checked)


if _native.module is not None:
    watch()
