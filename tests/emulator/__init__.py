"""The real kernels, handlers and `connect`, compiled for the host and run on CPU devices.

Only `device/ptx.cuh`, the compiler and the driver are replaced. It shows that the logic is
right, and says nothing about speed or about the GPU's memory model.
"""

import ctypes
import fcntl
import importlib.util
import os
import pathlib
import subprocess
import sys

SOURCE = pathlib.Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / f"emulator-{sys.implementation.cache_tag}"


def build(target="_ffi", folder=BUILD, options=()):
    """Brings a CMake target up to date. Several processes may call this at once."""
    folder.mkdir(parents=True, exist_ok=True)
    tools = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    configure = ["-S", SOURCE, "-B", folder, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}"]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        steps = [] if (folder / "build.ninja").exists() else [[*configure, *options]]
        for arguments in [*steps, ["--build", folder, "--target", target]]:
            done = subprocess.run(
                ["cmake", *arguments],
                env=os.environ | {"PATH": tools},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise RuntimeError(f"the host build failed:\n{done.stdout}{done.stderr}")


def _library():
    return next(BUILD.glob("_ffi*.so"))


def install():
    """Makes this process treat its CPU devices as GPUs. There is no way back."""
    import jax

    from jax_custom_ar._base import _native
    from jax_custom_ar._peers import _driver, _scheduling
    from jax_custom_ar._rules import _lowering
    from tests.emulator.compiler import HostCompiler
    from tests.emulator.memory import HostDriver

    build()
    spec = importlib.util.spec_from_file_location("emulator._ffi", _library())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    ctypes.CDLL(str(_library()), ctypes.RTLD_GLOBAL)  # Kernels call into it.
    jax.devices()  # Starting later, the CPU backend would register handlers before their types.
    _native.register(module, "cpu")
    _native.use_compiler(HostCompiler(module.headers()))
    _lowering.register("cpu")
    _scheduling.watch()
    driver = HostDriver()
    _driver.get = lambda: driver
    _driver.is_cuda = lambda device: device.platform == "cpu"


def sent_bytes(rank, stray=False):
    """How many payload bytes a rank has stored into other ranks' workspaces so far.

    With `stray`, only those that a warp did not store as whole 128-byte lines.
    """
    library = ctypes.CDLL(str(_library()))
    count = library.emulated_stray_bytes if stray else library.emulated_sent_bytes
    count.restype = ctypes.c_uint64
    return count(rank)


def take_prefetches():
    """The ranges of addresses that kernels have prefetched since the last call, in order."""
    take, ends = ctypes.CDLL(str(_library())).emulated_take_prefetch, (ctypes.c_uint64 * 2)()
    take.restype = ctypes.c_bool
    found = []
    while take(ends):
        found.append(tuple(ends))
    return sorted(found)


def launches_since_release():
    """How many kernels have been launched since one let the next start early."""
    count = ctypes.CDLL(str(_library())).emulated_launches_since_release
    count.restype = ctypes.c_uint64
    return count()


def leave_room(rank, clusters):
    """From now on only so many of a rank's clusters run at a time. 0 is all of them."""
    ctypes.CDLL(str(_library())).emulated_leave_room(rank, clusters)


def lose_warp(warp):
    """From now on no link delivers the data that this warp of any block sends. -1 is none."""
    ctypes.CDLL(str(_library())).emulated_lose_warp(warp)


def set_multiprocessors(count):
    """How many the blocks of a launch must fit on."""
    ctypes.CDLL(str(_library())).emulated_set_multiprocessors(count)
