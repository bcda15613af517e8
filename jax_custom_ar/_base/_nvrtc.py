"""NVIDIA's run-time compiler, through `cuda-bindings`."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax_custom_ar._base import _signals

# The first to know every supported architecture, and the option that turns its own cache off.
OLDEST = (12, 9)
ADVICE = 'install "jax_custom_ar[cuda13]", or "jax_custom_ar[cuda12]" beside jax[cuda12]'
# Constants change what a compiler would contract, and with that a row's bits.
_OPTIONS: tuple[str, ...] = (
    "--fmad=false",
    "--std=c++20",
    "--device-as-default-execution-space",
    "--no-cache",
)
_OPTIONS += ("--diag-suppress=186",)  # comparisons that a constant has made pointless


class CompilerError(RuntimeError):
    """There is no compiler, or it failed."""


def _call(name: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *values = getattr(nvrtc, name)(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompilerError(f"{name} failed with {status.name}")
    return values


@functools.cache
def _leave_signals_alone() -> None:
    _signals.keep_from(f"libnvrtc.so.{_call('nvrtcVersion')[0]}")


def _output(program: Any, kind: str) -> bytes:
    # NVRTC writes into this. Python shares its `bytes` of length 1, which an empty log would be.
    buffer = bytearray(_call(f"nvrtcGet{kind}Size", program)[0])
    _call(f"nvrtcGet{kind}", program, buffer)
    return bytes(buffer)


def run(source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code, or the PTX for a virtual architecture, and the log."""
    _leave_signals_alone()
    texts, names = ([text.encode() for text in part] for part in (headers.values(), headers))
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"call.cu", len(names), texts, names)

    def log() -> str:
        return _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")

    try:
        _call("nvrtcCompileProgram", program, len(options), [text.encode() for text in options])
        virtual = any(option.startswith("--gpu-architecture=compute") for option in options)
        return _output(program, "PTX" if virtual else "CUBIN"), log()
    except CompilerError as error:
        raise CompilerError(f"{error}\n{log()}\nThe kernel's source:\n{source}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def spills(log: str) -> bool:
    return bool(re.search(r"\b[1-9]\d* bytes (stack frame|spill stores)", log))


def kernel(source: str, headers: Mapping[str, str], options: Sequence[str]) -> tuple[bytes, str]:
    """As `run`. ffi/device/config.cuh says what a second attempt changes."""
    image, log = run(source, headers, options)
    return run(source, headers, (*options, "-DCAR_SPILLED=true")) if spills(log) else (image, log)


@functools.cache
def version() -> tuple[int, ...]:
    """With the build, which `nvrtcVersion` leaves out."""
    try:
        release = tuple(_call("nvrtcVersion"))
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise CompilerError(f"NVRTC cannot be loaded ({reason}); {ADVICE}") from None
    if release < OLDEST:
        found, needed = (".".join(map(str, numbers)) for numbers in (release, OLDEST))
        raise CompilerError(f"NVRTC is {found}, and the kernels need {needed}; {ADVICE}")
    ptx, _ = run("", {}, ("--no-cache", "--gpu-architecture=compute_80"))
    return (*release, *map(int, re.findall(rb", V\d+\.\d+\.(\d+)", ptx)))


def options(architecture: int) -> tuple[str, ...]:
    """For a GPU that is newer than the compiler they give PTX, which the driver compiles."""
    known = _call("nvrtcGetSupportedArchs")[0]
    target = f"sm_{architecture}{'a' * (architecture >= 90)}"
    if architecture not in known:
        target = f"compute_{max(older for older in known if older < architecture)}"
    return *_OPTIONS, "--ptxas-options=-v", f"--gpu-architecture={target}"
