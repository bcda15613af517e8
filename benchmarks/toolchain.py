"""Builds a benchmark's C++ driver, with tools that it installs into an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "drivers"
# The package's build requirements, and the tools that scikit-build-core would bring.
TOOLS = ("cmake", "ninja", "nanobind", "jaxlib==0.10.2")
COMPILER = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"
_BIN = FOLDER / "tools" / "bin"


def pip(*arguments: str | Path) -> None:
    if not (_BIN / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", _BIN.parent], check=True)
    subprocess.run([_BIN / "python", "-m", "pip", "--quiet", *arguments], check=True)


def build(name: str, architecture: str, *options: str) -> Path:
    """The driver in benchmarks/`name` for one GPU architecture, such as "90a"."""
    if not (_BIN / "cmake").exists():
        pip("install", *TOOLS, COMPILER)
    variables = os.environ | {
        "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}",
        "JAX_CUSTOM_AR_ARCHITECTURES": architecture,
    }
    binary = FOLDER / architecture
    options += (f"-DPython_EXECUTABLE={_BIN / 'python'}", "-DCMAKE_BUILD_TYPE=Release")
    for arguments in (
        ["-S", str(ROOT), "-B", str(binary), "-GNinja", *options],
        ["--build", str(binary), "--target", f"{name}_driver"],
    ):
        subprocess.run([_BIN / "cmake", *arguments], env=variables, check=True)
    return binary / "benchmarks" / name / f"{name}_driver"
