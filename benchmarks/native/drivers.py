"""Builds and loads the C++ drivers, with tools that it installs into an environment of its own."""

import functools
import importlib.machinery
import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from benchmarks.native.flashinfer import patches
from jax_custom_ar._base._compiler import Compiler

ROOT = Path(__file__).parents[2]
FLASHINFER = "flashinfer-python==0.7.8"
VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    # Each rank's stream needs a hardware queue of its own, and no kernel may load while one spins.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "CUDA_MODULE_LOADING": "EAGER",
}
# The package's build requirements, and the tools that scikit-build-core would bring.
_TOOLS = ("cmake", "ninja", "nanobind", "jaxlib", "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.2")
_FOLDER = ROOT / "build" / "drivers"
_BIN, _BINARY = _FOLDER / "tools" / "bin", _FOLDER / "binary"


def _pip(*arguments: str | Path) -> None:
    if not (_BIN / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", _BIN.parent], check=True)
    subprocess.run([_BIN / "python", "-m", "pip", "--quiet", *arguments], check=True)


def _flashinfer_data() -> Path:
    """The headers in its wheel, which is never installed."""
    data = _FOLDER / "flashinfer" / "data"
    if not data.exists():
        _pip("download", "--no-deps", "--dest", _FOLDER, FLASHINFER)
        with zipfile.ZipFile(next(_FOLDER.glob("flashinfer_python-*.whl"))) as wheel:
            wanted = ("flashinfer/data/include/", "flashinfer/data/spdlog/")
            wheel.extractall(
                _FOLDER, [name for name in wheel.namelist() if name.startswith(wanted)]
            )
    patches.apply(data / "include" / "flashinfer")
    return data


def build(name: str) -> None:
    if not (_BIN / "cmake").exists():
        _pip("install", *_TOOLS)
    variables = os.environ | {"PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"}
    options = [f"-DPython_EXECUTABLE={_BIN / 'python'}", "-DCMAKE_BUILD_TYPE=Release"]
    if name == "flashinfer":
        architecture = os.environ.get("FLASHINFER_ARCHITECTURE", "90a")
        options += [f"-DFLASHINFER_DATA={_flashinfer_data()}"]
        options += [f"-DFLASHINFER_ARCHITECTURE={architecture}"]
    for arguments in (
        ["-S", str(ROOT), "-B", str(_BINARY), "-GNinja", "-DBENCHMARK_DRIVERS=ON", *options],
        ["--build", str(_BINARY), "--target", f"{name}_driver"],
    ):
        subprocess.run([_BIN / "cmake", *arguments], env=variables, check=True)


@functools.cache
def load(name: str, folder: Path | None) -> Any:
    """The module of module.cc. Its kernels come from the package's compiler."""
    path = (folder or _BINARY / "benchmarks" / "native") / f"{name}_driver"
    loader = importlib.machinery.ExtensionFileLoader("driver", str(path))
    spec = importlib.util.spec_from_loader("driver", loader)
    assert spec is not None
    driver = importlib.util.module_from_spec(spec)
    loader.exec_module(driver)
    driver.use_compiler(Compiler(driver.headers()))
    return driver
