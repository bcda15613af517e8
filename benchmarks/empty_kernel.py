"""An FFI kernel that does nothing, to hold the host's cost of a call against."""

import ctypes
import functools
import pathlib
import shutil
import subprocess

import jax
import jaxlib
import numpy as np

from jax_custom_ar._measure.chains import NO_COMMAND_BUFFERS, Chain
from jax_custom_ar._measure.workloads import Arrays, Fetched, Workload, WrongResult

_SOURCE = pathlib.Path(__file__).with_name("empty_kernel.cc")
_TARGET = "benchmark_empty_kernel"


@functools.cache
def _register() -> None:
    library = _SOURCE.parents[1] / "build" / f"empty_kernel-{jaxlib.__version__}.so"
    if not library.exists() or library.stat().st_mtime < _SOURCE.stat().st_mtime:
        if shutil.which("g++"):
            compiler = ["g++", "-fPIC"]
        elif shutil.which("nvcc"):
            compiler = ["nvcc", "-Xcompiler=-fPIC", "--cudart=none"]
        else:
            raise RuntimeError("the empty kernel needs g++ or nvcc on PATH")
        library.parent.mkdir(exist_ok=True)
        flags = ["-O2", "-std=c++17", "-shared", "-I", jax.ffi.include_dir()]
        subprocess.run([*compiler, *flags, str(_SOURCE), "-o", str(library), "-ldl"], check=True)
    handlers = ctypes.CDLL(str(library))
    on_gpu = jax.default_backend() == "gpu"
    handler = jax.ffi.pycapsule(handlers.EmptyOnGpu if on_gpu else handlers.EmptyOnCpu)
    jax.ffi.register_ffi_target(_TARGET, handler, platform="CUDA" if on_gpu else "cpu")


def chain(work: Workload, links: int) -> Chain:
    """An FFI call with the operands and results of a fused norm, which does nothing."""

    def step(own: Arrays, common: Arrays) -> Arrays:
        _register()
        x, residual = own["x"], own["residual"]
        call = jax.ffi.ffi_call(
            _TARGET, (jax.typeof(x),) * 2, vmap_method="expand_dims", input_output_aliases={1: 1}
        )
        return dict(zip(("norm", "residual"), call(x, residual, common["weight"]), strict=True))

    def check(results: Fetched) -> float:
        if not np.array_equal(results["residual"][0], work.carried()["residual"][0]):
            raise WrongResult("the residual has changed")
        return 0.0

    return Chain(work, step, links, NO_COMMAND_BUFFERS, check=check, host_clock=True)
