"""Builds the driver against the headers in FlashInfer's wheel, which is never installed."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

FLASHINFER = "flashinfer-python==0.7.8"
ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "peer"
# The package's build requirements, and the tools that scikit-build-core would bring.
TOOLS = ("cmake", "ninja", "nanobind", "jaxlib==0.10.2")
COMPILER = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2"


def build(architecture: str) -> Path:
    """The driver for one GPU architecture, such as "90a"."""
    tools, data = FOLDER / "tools", FOLDER / "flashinfer" / "data"
    pip = [str(tools / "bin" / "python"), "-m", "pip", "--quiet"]
    if not data.exists():
        subprocess.run([sys.executable, "-m", "venv", tools], check=True)
        subprocess.run([*pip, "install", *TOOLS, COMPILER], check=True)
        subprocess.run([*pip, "download", "--no-deps", "--dest", FOLDER, FLASHINFER], check=True)
        with zipfile.ZipFile(next(FOLDER.glob("flashinfer_python-*.whl"))) as wheel:
            wanted = ("flashinfer/data/include/", "flashinfer/data/spdlog/")
            wheel.extractall(FOLDER, [name for name in wheel.namelist() if name.startswith(wanted)])
    variables = os.environ | {
        "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "JAX_CUSTOM_AR_ARCHITECTURES": architecture,
    }
    binary = FOLDER / architecture
    options = [
        f"-DFLASHINFER_DATA={data}",
        f"-DPython_EXECUTABLE={pip[0]}",
        "-DCMAKE_BUILD_TYPE=Release",
    ]
    for arguments in (
        ["-S", str(ROOT), "-B", str(binary), "-GNinja", *options],
        ["--build", str(binary), "--target", "peer_driver"],
    ):
        subprocess.run([tools / "bin" / "cmake", *arguments], env=variables, check=True)
    return binary / "benchmarks" / "peer" / "peer_driver"
