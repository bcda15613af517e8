"""The process that runs `certify`'s steps, so that one that hangs or crashes can be ended."""

import contextlib
import faulthandler
import multiprocessing
import os
import pathlib
import signal
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, cast

import jax

from jax_custom_ar._base import _compat
from jax_custom_ar._cli.certify import steps
from jax_custom_ar._peers._rendezvous import Rendezvous

# Long enough for a peer to compile a program, and short enough to go on after a dead link.
_KERNEL_SECONDS = "60"
_PROGRESS_SECONDS = 20
_LOG_LINES = 40


def _serve(pipe: Connection, log: pathlib.Path, job: dict[str, Any]) -> None:
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # Shows where a step hangs.
    os.environ.setdefault("JAX_CUSTOM_AR_TIMEOUT", _KERNEL_SECONDS)
    # A table would steer the planner, and might be of another group.
    os.environ.pop("JAX_CUSTOM_AR_TUNING", None)
    if job:
        jax.distributed.initialize(**job)
    while order := pipe.recv():
        try:
            answer = steps.perform(order)
        except Exception as error:
            traceback.print_exc()
            answer = steps.Answer("failed", f"{type(error).__name__}: {error}")
        pipe.send(answer)


def _new_job(rendezvous: Rendezvous) -> dict[str, Any]:
    """The workers form a job like their parents', at a port of its own."""
    index, processes, coordinator = _compat.job()
    if coordinator is None:
        return {}
    with socket.socket() as probe:
        probe.bind(("", 0))
        port = rendezvous.exchange(probe.getsockname()[1])[0]
    host = coordinator.rpartition(":")[0]
    visible = jax.config.values["jax_cuda_visible_devices"]
    return {
        "coordinator_address": f"{host}:{port}",
        "coordinator_bind_address": f"{host if host == '127.0.0.1' else '[::]'}:{port}",
        "num_processes": processes,
        "process_id": index,
        "local_device_ids": None if visible == "all" else list(map(int, visible.split(","))),
        "cluster_detection_method": "deactivate",
    }


class Worker:
    """Every process of the job starts one together. A step may take `limit` seconds."""

    def __init__(self, rendezvous: Rendezvous, log: pathlib.Path, limit: float) -> None:
        self._log, self._limit = log, limit
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, log, _new_job(rendezvous)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, order: steps.Order, progress: Callable[[str], None]) -> steps.Answer:
        """After a fault, the answer ends with what the worker printed last."""
        self._log.write_text("")
        started = time.monotonic()
        try:
            self._pipe.send(order)
            while (left := started + self._limit - time.monotonic()) > 0:
                if self._pipe.poll(min(left, _PROGRESS_SECONDS)):
                    answer = self._pipe.recv()
                    break
                progress(f"{time.monotonic() - started:.0f} s {self._printed(1)[:80]}")
            else:
                os.kill(cast(int, self._process.pid), signal.SIGUSR1)
                time.sleep(0.5)
                answer = steps.Answer("hung", f"it did not end within {self._limit:g} s")
        except (EOFError, ConnectionError):
            self._process.join(5)
            answer = steps.Answer("crashed", f"its process ended with {self._process.exitcode}")
        if answer.outcome in ("passed", "unavailable"):
            return answer
        detail = f"{answer.detail}\n{self._printed(_LOG_LINES)}".strip()
        return steps.Answer(answer.outcome, detail, answer.fields)

    def stop(self, patience: float) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        self._process.join(patience)
        self._process.kill()
        self._process.join(self._limit)

    def _printed(self, lines: int) -> str:
        printed = self._log.read_text(errors="replace").splitlines()
        return "\n".join(line[:300] for line in printed[-lines:])
