"""Keeps a loaded library from taking the process's signals.

While it parses, NVRTC points SIGINT and SIGTERM at a handler that hangs or ends the process. It
then puts the old ones back with SA_RESTART, after which Ctrl-C no longer ends a wait in Python. It
has no option against that, so its own import of `signal` is pointed at a function with no effect.
"""

import ctypes
import itertools
import mmap
import os

# From elf.h: the tags of the dynamic section, and the size of a symbol.
_END, _IMPORTS_BYTES, _NAMES, _SYMBOLS, _IMPORTS = 0, 2, 5, 6, 23
_SYMBOL_BYTES = 24
_Word = ctypes.c_uint64


def _slots(library: ctypes.CDLL, name: bytes) -> list[int]:
    """The addresses through which the library calls an imported function."""
    base, _, dynamic = (_Word * 3).from_address(library._handle)  # glibc's link_map
    pairs = ((_Word * 2).from_address(at) for at in itertools.count(dynamic, 16))
    tags = {tag: value for tag, value in itertools.takewhile(lambda p: p[0] != _END, pairs)}
    imports = (_Word * 3 * (tags[_IMPORTS_BYTES] // 24)).from_address(tags[_IMPORTS])

    def name_of(symbol: int) -> bytes:
        start = ctypes.c_uint32.from_address(tags[_SYMBOLS] + symbol * _SYMBOL_BYTES).value
        return ctypes.string_at(tags[_NAMES] + start)

    return [base + offset for offset, info, _ in imports if name_of(info >> 32) == name]


def keep_from(soname: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    for slot in _slots(ctypes.CDLL(soname, os.RTLD_NOLOAD), b"signal"):
        page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
        if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
            raise OSError(ctypes.get_errno(), f"the imports of {soname} cannot be changed")
        # It ignores the arguments, and its 0 reads as SIG_DFL.
        nothing = ctypes.cast(libc.sched_yield, ctypes.c_void_p)
        ctypes.c_void_p.from_address(slot).value = nothing.value
