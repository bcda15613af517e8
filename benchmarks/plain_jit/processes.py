"""Starts a process for each rank, and hands on their answers as they come."""

import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from benchmarks.plain_jit.job import Job, launcher
from jax_custom_ar._measure.nccl import FIRST_TO_SHARE, SHARING, version

# Otherwise the host launches each collective, and sets the pace of XLA's form.
_COMMAND_BUFFERS = "--xla_gpu_enable_command_buffer=+COLLECTIVES"


class RankFailed(Exception):
    """Its text is every rank's output."""


def share_gpus(world: int) -> bool:
    return 0 < launcher.find_gpus()[0] < world


def check_nccl(path: Path) -> None:
    try:
        found = version(str(path.resolve()))
    except (OSError, AttributeError) as error:
        raise ValueError(f"--nccl is {path}, which is no libnccl.so.2: {error}") from error
    if found < FIRST_TO_SHARE:
        major, minor = divmod(found // 100, 100)
        raise ValueError(f"--nccl is version {major}.{minor}; ranks can share a GPU from 2.30 on")


def _variables(world: int, nccl: Path | None) -> dict[str, str]:
    # With a GPU in the machine, JAX is not to fall back to the CPU.
    variables = {"JAX_PLATFORMS": "cuda" if launcher.find_gpus()[0] else "cpu"}
    if nccl:
        variables["LD_PRELOAD"] = str(nccl.resolve())
    if share_gpus(world):
        variables |= SHARING | {
            "NCCL_HOSTID": "one",  # so that NCCL takes its peer-to-peer path
            "JAX_CUSTOM_AR_TIMEOUT": "10",  # so that a stall names its rank
            "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{0.5 / world:.3f}",
        }
    return variables


def check_worlds(worlds: Sequence[int], nccl: Path | None) -> None:
    if nccl:
        check_nccl(nccl)
    for world in worlds:
        if world == 1:
            raise ValueError("--worlds has 1, where nothing is summed; pass 2 or more")
        if share_gpus(world) and not nccl:
            raise ValueError(
                f"{world} ranks must share a GPU, which NCCL allows from 2.30 on; pass --nccl with "
                "the libnccl.so.2 of a wheel such as nvidia-nccl-cu13==2.31.2"
            )


def run(command: list[str], world: int, nccl: Path | None, timeout: float) -> Any:
    """Each rank's `CompletedProcess`."""
    # The launcher adds its own flags to these.
    if _COMMAND_BUFFERS not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_COMMAND_BUFFERS} {flags}"
    options = {"mps": share_gpus(world), "variables": _variables(world, nccl), "grace": 3}
    return launcher.launch(command, processes=world, timeout=timeout, **options)


def answers(job: Job, world: int, nccl: Path | None) -> Iterator[dict[str, Any]]:
    with tempfile.NamedTemporaryFile("r") as log, ThreadPoolExecutor(1) as pool:
        told = json.dumps(dataclasses.asdict(dataclasses.replace(job, log=log.name)))
        command = [sys.executable, "-m", "benchmarks.plain_jit.rank", told]
        running = pool.submit(run, command, world, nccl, job.timeout)
        unfinished, done = "", False
        try:
            while not done:
                done = bool(wait([running], timeout=0.2).done)
                *lines, unfinished = (unfinished + log.read()).split("\n")
                yield from map(json.loads, lines)
        finally:
            if not done:
                launcher.cancelled.set()
    if any(result.returncode for result in running.result()):
        raise RankFailed(launcher.transcript(running.result()))
