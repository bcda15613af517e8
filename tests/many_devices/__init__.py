"""Shows one GPU to JAX as several devices. NCCL refuses them, and they overlap only under MPS."""

import os
import subprocess
from pathlib import Path

VARIABLE = "JAX_CUSTOM_AR_TEST_MANY_DEVICES"
_ALIAS = "libcuda_real.so"


def _gcc(*arguments):
    command = ["gcc", "-shared", "-fPIC", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")


def build(folder, driver, devices):
    """Builds the fixture in `folder`, and returns the variables that make a process load it."""
    alias = Path(folder) / _ALIAS
    # The driver's soname is the fixture's, so link to an empty library and swap the driver in.
    _gcc("-x", "c", os.devnull, f"-Wl,-soname,{_ALIAS}", "-o", alias)
    _gcc(
        Path(__file__).with_name("libcuda.c"),
        f"-DDEVICES={devices}",
        f'-DREAL_DRIVER="{alias}"',
        f"-Wl,-soname,libcuda.so.1,-rpath,{folder},--no-as-needed",
        *(alias, "-ldl", "-pthread"),
        *("-o", Path(folder) / "libcuda.so.1"),
    )
    alias.unlink()
    alias.symlink_to(driver)
    path = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, path)),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        VARIABLE: str(devices),
    }
