"""Lets NCCL, and so `psum`, run between processes that share a GPU, on its peer-to-peer path."""

import ctypes
import os
import pathlib

FIRST_TO_SHARE = 23000
SHARING = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MAX_CTAS": "16",  # Every rank's blocks must be resident at once.
}
# Otherwise the host launches each collective, and sets its pace.
IN_COMMAND_BUFFERS = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,COLLECTIVES"}


def version(library: str = "libnccl.so.2") -> int:
    """As 10000 major + 100 minor + patch. By default it is the one that JAX has loaded."""
    code = ctypes.c_int()
    ctypes.CDLL(library).ncclGetVersion(ctypes.byref(code))
    return code.value


def check_can_share(path: pathlib.Path) -> None:
    try:
        found = version(str(path.resolve()))
    except (OSError, AttributeError) as error:
        raise ValueError(f"--nccl is {path}, which is no libnccl.so.2: {error}") from error
    if found < FIRST_TO_SHARE:
        major, minor = divmod(found // 100, 100)
        raise ValueError(f"--nccl is version {major}.{minor}; ranks can share a GPU from 2.30 on")


def share_gpu() -> None:
    """Call it before the first collective, when NCCL reads its variables. The user's own stay."""
    if version() >= FIRST_TO_SHARE:
        os.environ.update(SHARING | dict(os.environ))


def shares_gpu() -> bool:
    return os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
