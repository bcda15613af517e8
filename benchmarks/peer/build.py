"""Builds the driver against the headers in FlashInfer's wheel, which is never installed."""

import zipfile
from pathlib import Path

from benchmarks import toolchain
from benchmarks.peer import patches

FLASHINFER = "flashinfer-python==0.7.8"
FOLDER = toolchain.ROOT / "build" / "peer"


def build(architecture: str) -> Path:
    """The driver for one GPU architecture, such as "90a"."""
    data = FOLDER / "flashinfer" / "data"
    if not data.exists():
        toolchain.pip("download", "--no-deps", "--dest", FOLDER, FLASHINFER)
        with zipfile.ZipFile(next(FOLDER.glob("flashinfer_python-*.whl"))) as wheel:
            wanted = ("flashinfer/data/include/", "flashinfer/data/spdlog/")
            wheel.extractall(FOLDER, [name for name in wheel.namelist() if name.startswith(wanted)])
    patches.apply(data / "include" / "flashinfer")
    return toolchain.build(
        "peer", f"-DPEER_ARCHITECTURE={architecture}", f"-DFLASHINFER_DATA={data}"
    )
