"""Derives the headers that the driver compiles from those in FlashInfer's wheel."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple


class Edit(NamedTuple):
    pattern: str
    replacement: str
    matches: int


class Patch(NamedTuple):
    source: str
    sha256: str
    result: str
    edits: tuple[Edit, ...]


_PATCHES = (
    # One GPU has no multicast. Each kernel has one such store, and mnnvl.cu defines its stand-in.
    Patch(
        "comm/trtllm_mnnvl_allreduce.cuh",
        "d8f1f0e8f8543ed75c2e6086cbec5070ed96a234f448e7e0c090654edf8a8c07",
        "comm/mnnvl_unicast.cuh",
        (
            Edit(
                r"(reinterpret_cast<\w+\*>\(\s*&(?:stagePtrMcast|broadcastBufW)\[[^;=]+)=([^;]+);",
                r"::store_to_every_rank<WorldSize>(&\1,\2);",
                2,
            ),
        ),
    ),
    # The norms after FusedAddRMSNorm need the headers of cuBLAS and cuRAND, and are not timed.
    Patch(
        "norm.cuh",
        "23937a80630acf2b4f66999dd90685e250c45583023f7539be017cfcc9d4949b",
        "rms_norms.cuh",
        (
            Edit(r'#include "flashinfer/trtllm/.*', "#include <cfloat>", 3),
            Edit(r"using namespace tensorrt_llm::common;", "", 1),
            Edit(r"(?s)(cudaError_t FusedAddRMSNorm\(.*?\n}\n).*", r"\1}}\n#endif\n", 1),
        ),
    ),
)


def apply(headers: Path) -> None:
    """Writes each result beside its source, whose relative includes it keeps."""
    for patch in _PATCHES:
        source = headers / patch.source
        if hashlib.sha256(source.read_bytes()).hexdigest() != patch.sha256:
            raise RuntimeError(f"{source} has changed; check its patch and its launches anew")
        text = source.read_text()
        for edit in patch.edits:
            text, matches = re.subn(edit.pattern, edit.replacement, text)
            if matches != edit.matches:
                raise RuntimeError(f"{source} has {matches} matches for {edit}")
        result = headers / patch.result
        # A newer file would be compiled again.
        if not result.exists() or result.read_text() != text:
            result.write_text(text)
