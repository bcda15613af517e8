"""The driver's virtual memory calls on host memory: an allocation is a memfd."""

import contextlib
import ctypes
import mmap
import os

from jax_custom_ar._peers._driver import DriverError, Gpu

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_FIXED = 0x10
_INACCESSIBLE = (0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def _mmap(address, size, protection, flags, descriptor):
    flags |= _FIXED if address else 0
    mapped = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == ctypes.c_void_p(-1).value:
        raise DriverError(f"mmap failed with {os.strerror(ctypes.get_errno())}")
    return mapped


class HostDriver:
    """Every device is a context on one small Hopper GPU."""

    multiprocessors = 32

    def gpu(self, device):
        ordinal = device.id  # XLA:CPU tells handlers the global id
        return Gpu(
            ordinal, 0, ordinal + 1, "GPU-emulated", "Emulated GPU", self.multiprocessors, 90
        )

    def neighbours(self, gpu):
        return {}

    def version(self):
        return 13000

    def current(self, gpu):
        return contextlib.nullcontext()

    def reserve(self, size, alignment):
        return _mmap(None, size, *_INACCESSIBLE)

    def allocate(self, gpu, size, fabric):
        if fabric:
            raise DriverError("cuMemCreate failed with CUDA_ERROR_NOT_PERMITTED")
        memory = os.memfd_create("workspace")
        os.ftruncate(memory, size)
        return memory

    def export(self, memory, fabric):
        return os.dup(memory)

    def adopt(self, shared):
        return os.dup(shared)

    def map(self, address, size, memory, gpus):
        _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, memory)

    def unmap(self, address, size):
        _mmap(address, size, *_INACCESSIBLE)

    def release(self, memory):
        os.close(memory)

    def supports_multicast(self, gpu):
        return False
