"""The package's compiler and cache, with the host's C++ compiler in the place of NVRTC."""

import os
import pathlib
import subprocess
import tempfile

from jax_custom_ar._base._cache import Cache
from jax_custom_ar._base._compiler import Compiler
from jax_custom_ar._base._nvrtc import CompilerError

HERE = pathlib.Path(__file__).parent
ROOT = HERE.parents[1]
OPTIONS = ("-std=c++20", "-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-shared")
OPTIONS += ("-fno-semantic-interposition", "-fvisibility-inlines-hidden", "-fno-exceptions")
OPTIONS += ("-nostdlib", "-pipe", "-s", "-w")


class HostCompiler(Compiler):
    version = (13, 0, 0)

    def __init__(self, headers):
        own = {name: (HERE / name).read_text() for name in ("device/ptx.cuh", "machine.h")}
        super().__init__(headers | own)

    @property
    def cache(self):
        if "JAX_CUSTOM_AR_CACHE" in os.environ:
            return super().cache
        return Cache(ROOT / "build/emulated-kernels")

    def options(self, architecture):
        return os.environ.get("CXX", "c++"), *OPTIONS

    def compile(self, source, options):
        with tempfile.TemporaryDirectory() as folder:
            for name, text in self.headers.items():
                pathlib.Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                pathlib.Path(folder, name).write_text(text)
            library = pathlib.Path(folder, "kernel.so")
            command = [*options, f"-I{folder}", "-xc++", "-", "-o", library]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise CompilerError(done.stderr)
            return library.read_bytes()
