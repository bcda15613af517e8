"""Refuses to compile a program in which XLA could run two exchanges at once on one workspace."""

import io
import re
import weakref
from typing import Any

from jax.extend.mlir import ir

from jax_custom_ar._base import _compat, _native

_OPTION = "xla_gpu_command_buffer_scheduling_mode"
_MODES = {"0": "SERIALIZE", "1": "CONCURRENT", "2": "LHS", "3": "CONCURRENT_REGIONS"}
_IN_TURN = ("SERIALIZE", "LHS")
# The fields that lead from a CompileOptionsProto to its build options, debug options and that mode.
_FIELDS = (3, 3, 404)
_OTHER_STREAM = re.compile(rf"\b({'|'.join(_compat.OTHER_STREAMS)}) =")
# An exchange between ranks, or a placeholder that XLA's partitioner may turn into one.
_EXCHANGE = re.compile(rf'@{_native.TARGET}(\.(partitioned|start)\(|\(.*\bgroup = "[^"])')
_CALLEE = re.compile(r'\bcall @("[^"]*"|[\w$.]+)')


_passed: weakref.WeakKeyDictionary[ir.Module, str] = weakref.WeakKeyDictionary()


def _varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _field(message: bytes, number: int) -> bytes | int:
    """A nested message or a number of a protocol buffer, or 0 if that lacks it."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        found, kind = divmod(_varint(stream), 8)
        size = {1: 8, 5: 4}.get(kind) or _varint(stream)
        value = stream.read(size) if kind else size
        if found == number:
            return value
    return 0


def _mode(options: Any) -> tuple[str, str]:
    """The scheduling mode as XLA has read it, and where it comes from."""
    if _OPTION in (overrides := dict(options.env_option_overrides)):
        given = str(overrides[_OPTION])
        return _MODES.get(given, given), "compiler_options"
    value = options.SerializeAsString()
    for number in _FIELDS:
        value = _field(value or b"", number)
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


def _check(module: ir.Module, mode: str, where: str) -> None:
    text = _text(module)
    if not _EXCHANGE.search(text):
        return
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


def _check_programs() -> None:
    for module, options in _compat.being_compiled():
        mode, where = _mode(options)
        if _passed.get(module) != mode:
            _check(module, mode, where)
            _passed[module] = mode


def watch() -> None:
    """Each exchange's handler then has its program checked, be it traced, exported or cached."""
    _native.module.use_program_check(_check_programs)


if _native.module is not None:
    watch()
