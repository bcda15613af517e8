"""What our kernels are held against beside XLA's code: a device copy, and an empty FFI kernel."""

import ctypes
import functools
import pathlib
import shutil
import subprocess

import jax
import jaxlib
import numpy as np

from jax_custom_ar._measure.chains import NO_COMMAND_BUFFERS, Chain, links_for
from jax_custom_ar._measure.workloads import Arrays, Fetched, Workload, WrongResult

_SOURCE = pathlib.Path(__file__).with_name("empty_kernel.cc")
_TARGET = "benchmark_empty_kernel"


def _identical(got: np.ndarray, wanted: np.ndarray) -> float:
    if not np.array_equal(got.view(np.uint16), wanted.view(np.uint16)):
        raise WrongResult("the result is not the expected copy of the input")
    return 0.0


def moved_bytes(work: Workload) -> int:
    """What `rms_norm` must read and write: x, the residual twice, and its output."""
    output = {"norm": 2, "fp8": 1, "nvfp4": 1 / 2 + 1 / 16}[work.pattern]
    return int(work.rows * work.columns * (6 + output))


def device_copy(like: Workload, links: int) -> Chain:
    """A kernel that reads and writes as many bytes as `like`, rounded to whole rows."""
    work = Workload("sum", 1, round(moved_bytes(like) / (4 * like.columns)), like.columns)

    def step(own: Arrays, common: Arrays) -> Arrays:
        return {"copy": -own["x"]}  # XLA would delete a copy that changed nothing.

    def check(results: Fetched) -> float:
        return _identical(results["copy"][0][::61], -work.own()["x"][0, ::61])

    return Chain(work, step, links_for(work, links), check=check)


@functools.cache
def _register_empty_kernel() -> None:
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


def empty_kernel(work: Workload, links: int) -> Chain:
    """An FFI call with the operands and results of a fused norm, which does nothing."""

    def step(own: Arrays, common: Arrays) -> Arrays:
        _register_empty_kernel()
        x, residual = own["x"], own["residual"]
        call = jax.ffi.ffi_call(
            _TARGET, (jax.typeof(x),) * 2, vmap_method="expand_dims", input_output_aliases={1: 1}
        )
        return dict(zip(("norm", "residual"), call(x, residual, common["weight"]), strict=True))

    def check(results: Fetched) -> float:
        return _identical(results["residual"][0], work.carried()["residual"][0])

    return Chain(work, step, links, NO_COMMAND_BUFFERS, check=check, host_clock=True)
