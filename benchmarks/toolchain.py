"""Builds a benchmark's C++ driver, with tools that it installs into an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "drivers"
# The package's build requirements, and the tools that scikit-build-core would bring.
TOOLS = ("cmake", "ninja", "nanobind", "jaxlib")
COMPILER = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"
_BIN = FOLDER / "tools" / "bin"


def pip(*arguments: str | Path) -> None:
    if not (_BIN / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", _BIN.parent], check=True)
    subprocess.run([_BIN / "python", "-m", "pip", "--quiet", *arguments], check=True)


def build(name: str, *options: str) -> Path:
    """The driver in benchmarks/`name`."""
    if not (_BIN / "cmake").exists():
        pip("install", *TOOLS, COMPILER)
    variables = os.environ | {"PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"}
    binary = FOLDER / "binary"
    options += (f"-DPython_EXECUTABLE={_BIN / 'python'}", "-DCMAKE_BUILD_TYPE=Release")
    for arguments in (
        ["-S", str(ROOT), "-B", str(binary), "-GNinja", "-DBENCHMARK_DRIVERS=ON", *options],
        ["--build", str(binary), "--target", f"{name}_driver"],
    ):
        subprocess.run([_BIN / "cmake", *arguments], env=variables, check=True)
    return binary / "benchmarks" / f"{name}_driver"
