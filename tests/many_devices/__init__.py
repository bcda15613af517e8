"""Shows one GPU to JAX as several devices. NCCL refuses them, and they overlap only under MPS."""

import os
import subprocess
from pathlib import Path

VARIABLE = "JAX_CUSTOM_AR_TEST_MANY_DEVICES"
_NVML = "libnvidia-ml.so.1"


def _gcc(*arguments):
    command = ["gcc", "-shared", "-fPIC", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr}")


def _stand_in(folder, source, name, real, *options):
    alias = Path(folder) / f"real_{name}"
    # The real soname is the fixture's, so link to an empty library and swap the real one in.
    _gcc("-x", "c", os.devnull, f"-Wl,-soname,{alias.name}", "-o", alias)
    _gcc(
        Path(__file__).with_name(source),
        *options,
        f'-DREAL_DRIVER="{alias}"',
        f"-Wl,-soname,{name},-rpath,{folder},--no-as-needed",
        *(alias, "-ldl", "-pthread"),
        *("-o", Path(folder) / name),
    )
    alias.unlink()
    alias.symlink_to(real)


def _as_a_node(folder, driver, devices):
    """What XLA asks for before it runs its own collective kernels: NVLinks and peer access."""
    from cuda import pathfinder  # which only Linux has

    _stand_in(folder, "nvml.c", _NVML, Path(driver).with_name(_NVML))
    runtime = Path(pathfinder.load_nvidia_dynamic_lib("cudart").abs_path)
    name = ".".join(runtime.name.split(".")[:3])
    _stand_in(folder, "cudart.c", name, runtime, f"-DDEVICES={devices}", "-Wl,--default-symver")
    # JAX opens the real one by its path, and XLA takes whichever has been opened first.
    return {"LD_PRELOAD": str(Path(folder) / name)}


def build(folder, driver, devices, nvlink=False):
    """Builds the fixture in `folder`, and returns the variables that make a process load it."""
    _stand_in(folder, "libcuda.c", "libcuda.so.1", driver, f"-DDEVICES={devices}")
    path = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, path)),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        VARIABLE: str(devices),
    } | (_as_a_node(folder, driver, devices) if nvlink else {})
