"""Reads the collectives of a compiled program from its text."""

import dataclasses
import re
from typing import Any

import jax

from jax_custom_ar._fuse._findings import SCOPE_PATTERN, XLA_SCOPE
from jax_custom_ar._rules._lowering import IN_OUR_PLACE

_SUMS = ("all-reduce", "reduce-scatter")
_COLLECTIVE = re.compile(
    r"= (?P<type>.+?) (?P<kind>all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute)"
    r"(?:-start)?\(|= .+? custom-call\(.*\) by (?!none)\w+\""
)
_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "s32": "int32"}
# Each sum then keeps its own line, and no other process is waited for.
_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "all-reduce-combiner,cpu-all-reduce-combiner,gpu-all-reduce-combiner",
    "xla_gpu_autotune_level": 0,
    "xla_gpu_shard_autotuning": False,
}


@dataclasses.dataclass(frozen=True)
class Collective:
    """`kind` is XLA's name for it, or "ours". `name` is the path of scopes to its primitive."""

    kind: str
    type: str
    name: str
    source: str
    matmuls: int = 0  # that run inside it

    @property
    def is_sum(self) -> bool:
        return self.kind in _SUMS


def _table(text: str, title: str) -> dict[str, str]:
    section = text.partition(f"\n{title}\n")[2].partition("\n\n")[0]
    return dict(line.split(" ", 1) for line in section.splitlines())


def _field(text: str, name: str) -> str:
    found = re.search(rf'\b{name}=(?:"([^"]*)"|(\d+))', text)
    return (found[1] or found[2] or "") if found else ""


def _is_ours_on_gpus(line: str, name: str) -> bool:
    """Whether one of XLA's collectives is what a call of `fuse` runs as, off GPUs."""
    # What replaces a placeholder loses its marks, but keeps JAX's names, which have no hyphen.
    answered = "/fused_or_not" in name and re.match(r"\s*(ROOT )?%[a-z_]+[. ]", line)
    return bool(
        SCOPE_PATTERN.search(name) and XLA_SCOPE not in name and (answered or IN_OUR_PLACE in line)
    )


def collectives(text: str) -> list[Collective]:
    titles = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
    files, functions, locations, frames = (_table(text, title) for title in titles)

    def source(line: str) -> str:
        """As `source_info_util.summarize` writes it."""
        frame = frames.get(_field(line, "stack_frame_id"), "")
        if not (at := locations.get(_field(frame, "file_location_id"))):
            return ""
        file, function = (
            files[_field(at, "file_name_id")],
            functions[_field(at, "function_name_id")],
        )
        return f"{file[1:-1]}:{_field(at, 'line')}:{_field(at, 'column')} ({function[1:-1]})"

    def readable(types: str) -> str:
        arrays = re.findall(r"(\w+)(\[[\d,]*\])", types)
        return ", ".join(_DTYPES.get(dtype, dtype) + sizes for dtype, sizes in arrays)

    found = []
    for line in text.splitlines():
        if match := _COLLECTIVE.search(line):
            name = _field(line, "op_name")
            kind = "ours" if _is_ours_on_gpus(line, name) else match["kind"] or "ours"
            inside = re.search(r'"(\d) matmuls and ', line)
            matmuls = int(inside[1]) if inside else 0
            found.append(
                Collective(kind, readable(match["type"] or ""), name, source(line), matmuls)
            )
    return found


def each_collective(lowered: jax.stages.Lowered) -> list[Collective]:
    return collectives(lowered.compile(_OPTIONS).as_text() or "")
