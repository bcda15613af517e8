"""Runs a C++ driver with the package's compiler. It takes the driver's path and arguments."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path

from jax_custom_ar._base._compiler import Compiler

_PTX = "device/ptx.cuh"


def command(driver: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", __name__, str(driver.absolute()), *arguments]


def with_link(headers: Mapping[str, str], folder: str) -> dict[str, str]:
    """With the headers of a benchmark's folder, whose ptx.cuh wraps ours as prompt_ptx.cuh."""
    root = Path(__file__).parent / folder
    own = {path.name: path.read_text() for path in root.glob("*.h")}
    return {**headers, **own, "prompt_ptx.cuh": headers[_PTX], _PTX: (root / "ptx.cuh").read_text()}


def main(path: str, *arguments: str) -> int:
    spec = importlib.util.spec_from_loader(
        "driver", importlib.machinery.ExtensionFileLoader("driver", path)
    )
    assert spec is not None and spec.loader is not None
    driver = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(driver)
    delayed = any(argument.startswith("--delay=") for argument in arguments)
    driver.use_compiler(
        Compiler(with_link(driver.headers(), "link") if delayed else driver.headers())
    )
    return driver.run(arguments)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
