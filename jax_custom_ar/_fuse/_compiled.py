"""Reads the collectives of a compiled program from its text."""

import collections
import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jax_custom_ar._base import _native
from jax_custom_ar._fuse._findings import SCOPE_PATTERN, XLA_SCOPE
from jax_custom_ar._fuse.report import _groups
from jax_custom_ar._fuse.report._hlo import Array, Instruction, Module, Runs, field, integers
from jax_custom_ar._fuse.report._sources import Frames
from jax_custom_ar._rules._lowering import IN_OUR_PLACE

BY_HALVES = {"both": "all-reduce", "scatter": "reduce-scatter", "gather": "all-gather"}
SUMS = ("all-reduce", "reduce-scatter")
_OPERATIONS = (
    *BY_HALVES.values(),
    *("all-to-all", "ragged-all-to-all", "collective-permute", "collective-broadcast", "send"),
)
_TARGETS = (_native.TARGET, _native.START_TARGET)
_DESCRIPTION = re.compile(r"(?:(\d+) matmuls and )?\w+\((.*)\) by (\w+)")
_COMBINERS = (
    f"{backend}{operation}-combiner"
    for backend in ("", "cpu-", "gpu-")
    for operation in (*BY_HALVES.values(), "collective-permute")
)
# Each collective then keeps its own line, and no other process is waited for.
_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": ",".join(_COMBINERS),
    "xla_gpu_autotune_level": 0,
    "xla_gpu_shard_autotuning": False,
}
# For CPUs XLA widens bfloat16 and FP8 before it exchanges them, from this pass on. Only a dump
# shows the partitioned program with the dtypes that GPUs would exchange.
_WIDENING = "all-reduce-promotion"
_OPTIONS_FOR_CPUS: dict[str, Any] = {
    "xla_dump_hlo_pass_re": _WIDENING,
    "xla_dump_hlo_module_re": ".*",  # MaxText sets a filter.
    "xla_dump_hlo_as_text": True,
    "xla_backend_optimization_level": 0,  # The program never runs.
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What a custom call of ours says of itself. `group` is the key of its groups."""

    exchange: str
    group: str
    has_epilogue: bool
    has_owners: bool


@dataclasses.dataclass(frozen=True)
class Collective:
    """One instruction that exchanges data between devices.

    Attributes:
      operation: XLA's name for what it does.
      results: on one device.
      name: the path of scopes to its primitive, or to the loop around it if it has none.
      world: the devices in a group, or 0 if that is not known.
      groups: of one of XLA's. Those of a permutation are its pairs.
      marked: whether lowering has said that on GPUs a kernel of ours takes its place.
      answered: whether it is part of what took a placeholder's place.
      matmuls: how many run inside it.
      may_be_widened: whether its dtype is that for CPUs, and the one for GPUs is not known.
    """

    operation: str
    results: tuple[Array, ...]
    name: str
    frames: Frames
    runs: Runs
    world: int
    groups: _groups.Partitions = ()
    marked: bool = False
    answered: bool = False
    kernel: Kernel | None = None
    matmuls: int = 0
    may_be_widened: bool = False

    @property
    def scopes(self) -> list[str]:
        return SCOPE_PATTERN.findall(self.name)

    @property
    def primitive(self) -> str:
        return self.name.rpartition("/")[2] if self.frames else ""

    @property
    def kind(self) -> str:
        """The operation, or "ours" for a kernel of ours and what a call of `fuse` is off GPUs."""
        stands_in = self.scopes and XLA_SCOPE not in self.name and (self.answered or self.marked)
        return "ours" if self.kernel or stands_in else self.operation

    @property
    def type(self) -> str:
        counts = collections.Counter(self.results).items()
        return ", ".join(f"{count} x " * (count > 1) + str(array) for array, count in counts)

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    @property
    def nbytes(self) -> int:
        """Those of the whole array, before it is scattered or after it is gathered."""
        shares = self.world if self.operation == "reduce-scatter" else 1
        return shares * sum(array.nbytes for array in self.results)


def _result(instruction: Instruction, described: str, operation: str, world: int) -> Array:
    """What a custom call's exchange alone would give. `described` is what a rank gives to it."""
    if leaves := re.fullmatch(r"(\d+) of (\w+), (\d+) wide", described):
        rows = int(field(instruction.text, "rows"))  # of norms, which exchange only their squares
        whole = Array(leaves[2], (int(leaves[3]),))
        return Array("float32", (int(leaves[1]), rows)) if rows else whole
    dtype, _, rest = described.partition("[")
    given = Array(dtype, integers(rest.partition("]")[0]))
    size = {"all-gather": given.size * world, "reduce-scatter": given.size // world}
    wanted = size.get(operation, given.size)
    shapes = (array.shape for array in (given, *instruction.results()) if array.size == wanted)
    return Array(dtype, next(shapes, (wanted,)))


def _ours(instruction: Instruction) -> dict[str, Any] | None:
    text = instruction.text
    described = _DESCRIPTION.fullmatch(field(text, "call"))
    if not described or described[3] == "none":
        return None
    operation, world = BY_HALVES[field(text, "halves")], int(field(text, "world"))
    named = not field(text, "results").startswith(("sum", "out"))
    kernel = Kernel(
        exchange=described[3],
        group=field(text, "group"),
        has_epilogue=named or bool(field(text, "row_program")),
        has_owners=field(text, "shard_residual") == "1",
    )
    results = (_result(instruction, described[2], operation, world),)
    found = {"operation": operation, "results": results, "world": world, "kernel": kernel}
    return found | {"matmuls": int(described[1] or 0)}


def _xlas(instruction: Instruction, operation: str, devices: int) -> dict[str, Any]:
    groups = _groups.read(instruction.text, devices)
    # What replaces a placeholder loses its marks, but keeps JAX's names, which have no hyphen.
    answered = "/fused_or_not" in instruction.op_name and "-" not in instruction.name
    return {
        "operation": operation,
        "results": tuple(instruction.results()),
        "world": max(map(len, groups), default=0),
        "groups": groups,
        "marked": IN_OUR_PLACE in instruction.text,
        "answered": answered,
    }


def collectives(text: str) -> list[Collective]:
    module, found = Module(text), []
    for instruction in module.instructions:
        operation, own = instruction.opcode.removesuffix("-start"), None
        if operation in _OPERATIONS and "is_host_transfer=true" not in instruction.text:
            own = _xlas(instruction, operation, module.devices)
        elif (
            operation == "custom-call" and field(instruction.text, "custom_call_target") in _TARGETS
        ):
            own = _ours(instruction)
        if own and (runs := module.runs(instruction.computation)).times:
            name = next(
                filter(None, (outer.op_name for outer in module.enclosing(instruction))), ""
            )
            found.append(Collective(name=name, frames=module.frames(instruction), runs=runs, **own))
    return found


def _with_dtypes(compiled: Sequence[Collective], earlier: Sequence[Collective]) -> list[Collective]:
    """Gives each collective the dtype that it had in an earlier form of the program."""
    dtypes: dict[object, set[str]] = collections.defaultdict(set)
    for c in earlier:
        dtypes[c.operation, c.name, c.frames, c.size].update(array.dtype for array in c.results)

    def narrowed(c: Collective) -> Collective:
        had = dtypes[c.operation, c.name, c.frames, c.size]
        if c.kernel:
            return c
        if len(had) != 1:
            return dataclasses.replace(c, may_be_widened=True)
        (dtype,) = had
        return dataclasses.replace(c, results=tuple(Array(dtype, a.shape) for a in c.results))

    return [*map(narrowed, compiled)]


def each_collective(lowered: jax.stages.Lowered, on_cpus: bool) -> list[Collective]:
    if not on_cpus:
        return collectives(lowered.compile(_OPTIONS).as_text() or "")
    with tempfile.TemporaryDirectory() as folder:
        options = _OPTIONS | _OPTIONS_FOR_CPUS | {"xla_dump_to": folder}
        text = lowered.compile(options).as_text() or ""
        files = Path(folder).glob(f"*.before_{_WIDENING}.txt")
        earlier = [c for file in files for c in collectives(file.read_text())]
    return _with_dtypes(collectives(text), earlier)
