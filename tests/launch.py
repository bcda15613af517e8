"""Starts ranks that need more than one plain process: several processes, MPS, or made-up devices.

python -m tests.launch --processes 4 -- --kernels emulated tests/call/test_numbers.py
python -m tests.launch --devices 8 --mps -- --kernels cuda tests/call/test_numbers.py
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests import many_devices

ROOT = Path(__file__).resolve().parents[1]
PROCESS_VARIABLE = "JAX_CUSTOM_AR_TEST_PROCESS"
TIMED_OUT = 124
# Set it to end every launch in flight, on whatever thread.
cancelled = threading.Event()

_PROBE = """
import ctypes, glob, json
for name in ["libcuda.so.1", *glob.glob("/usr/local/nvidia/lib*/libcuda.so.1")]:
    try:
        driver, count = ctypes.CDLL(name), ctypes.c_int()
    except OSError:
        continue
    if not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))):
        paths = [line.split()[-1] for line in open("/proc/self/maps") if "/libcuda.so" in line]
        print(json.dumps([count.value, paths[0]]))
        break
"""


@functools.cache
def find_gpus():
    """How many GPUs there are, and the driver's path. A child asks, so that we hold no context."""
    done = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    return tuple(json.loads(done.stdout or "[0, null]"))


@contextlib.contextmanager
def private_mps():
    """Runs an MPS daemon of our own, and yields the variables that make a process its client."""
    places = [os.environ.get("PATH", os.defpath), "/usr/local/nvidia/bin"]
    control = shutil.which("nvidia-cuda-mps-control", path=os.pathsep.join(places))
    if control is None:
        raise RuntimeError("nvidia-cuda-mps-control is not on PATH; it comes with NVIDIA's driver")
    # The folder holds sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="mps", dir="/tmp", ignore_cleanup_errors=True) as home:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": home, "CUDA_MPS_LOG_DIRECTORY": home}
        # The daemon looks for its server on PATH.
        path = os.pathsep.join([places[0], os.path.dirname(control)])
        log = Path(home, "output")

        def tell(*arguments, text=""):
            # Not a pipe, which the daemon would inherit and keep open.
            with log.open("a") as file:
                return subprocess.run(
                    [control, *arguments],
                    input=text.encode(),
                    env=os.environ | variables | {"PATH": path},
                    stdout=file,
                    stderr=file,
                    timeout=20,
                ).returncode

        if tell("-d"):
            raise RuntimeError(f"{control} -d failed: {log.read_text()}")
        try:
            yield variables
        finally:
            try:
                tell(text="quit\n")
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError, ValueError):
                    daemon = int(Path(home, "nvidia-cuda-mps-control.pid").read_text())
                    os.kill(daemon, signal.SIGKILL)


def process_variables(processes):
    """For each of `processes` copies, the variables that `join` reads."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    gpus = find_gpus()[0]
    for index in range(processes):
        variables = {
            PROCESS_VARIABLE: json.dumps([index, processes, port, index % max(gpus, 1)]),
            "JAX_NUM_CPU_DEVICES": "1",
            "no_grpc_proxy": "127.0.0.1",
        }
        if 0 < gpus < processes:
            # NCCL accepts two ranks on one GPU only if it takes them for separate hosts.
            variables |= {
                "NCCL_HOSTID": f"rank{index}",
                "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_IB_DISABLE": "1",
                "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05",
            }
        yield variables


def join(**options):
    """Joins the job that `launch` started. Call it before JAX's backend starts."""
    import jax

    index, processes, port, gpu = json.loads(os.environ[PROCESS_VARIABLE])
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        index,
        local_device_ids=[gpu],
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        **{"initialization_timeout": 120, "shutdown_timeout_seconds": 20} | options,
    )


def _xla_flags(processes, mps, more):
    flags = [*more, *os.environ.get("XLA_FLAGS", "").split()]
    if processes:
        # Sharded autotuning would wait for the processes that sit a test out.
        flags.append("--xla_gpu_shard_autotuning=false")
    if mps:
        # With its own dependent launches, even pure XLA code goes wrong when MPS is preempted.
        flags.append("--xla_gpu_enable_pdl=false")
    return " ".join(flags)


def _kill(child):
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def launch(
    command,
    *,
    processes=0,
    devices=0,
    nvlink=False,
    mps=False,
    timeout=600,
    grace=10,
    variables=None,
    flags=(),
):
    """Runs `command` and returns a `CompletedProcess` for each copy, with stderr in its stdout.

    Args:
      processes: start this many copies, which call `join`. 0 is one ordinary process.
      devices: show GPU 0 as this many devices.
      nvlink: show them with NVLinks.
      mps: run under a private MPS daemon.
      timeout: seconds after which all copies are killed. Their return code is then `TIMED_OUT`.
      grace: seconds that the others get once a copy has failed. None is until `timeout`.
      variables: more environment variables.
      flags: more of XLA's.
    """
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ranks")))
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        shared = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        shared.pop(PROCESS_VARIABLE, None)
        if devices:
            if not find_gpus()[0]:
                raise RuntimeError(f"devices is {devices}, but there is no GPU to make them from")
            shared |= many_devices.build(folder, find_gpus()[1], devices, nvlink)
        if mps:
            shared |= cleanup.enter_context(private_mps())
        shared["XLA_FLAGS"] = _xla_flags(processes, mps, flags)
        children = []
        for index, own in enumerate(process_variables(processes) if processes else [{}]):
            with (folder / f"{index}.log").open("w") as log:
                child = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=shared | own | (variables or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            cleanup.callback(_kill, child)
            children.append(child)

        deadline = time.monotonic() + timeout
        while None in (codes := [child.poll() for child in children]):
            if any(codes) and grace is not None:
                deadline = min(deadline, time.monotonic() + grace)
            if time.monotonic() > deadline or cancelled.wait(0.05):
                break
        results = []
        for index, code in enumerate(codes):
            output = (folder / f"{index}.log").read_text(errors="replace")
            if code is None:
                code, output = TIMED_OUT, output + "\nThe launcher killed this process.\n"
            if code and mps:
                logs = sorted(Path(shared["CUDA_MPS_LOG_DIRECTORY"]).glob("*.log"))
                output += "".join(f"\nMPS {log.name}:\n{log.read_text()[-600:]}" for log in logs)
            results.append(subprocess.CompletedProcess(command, code, output))
        return results


def transcript(results):
    """The output of every copy, under a heading each."""
    return "".join(
        f"----- process {index}, exit status {result.returncode} -----\n{result.stdout}\n"
        for index, result in enumerate(results)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    ranks = parser.add_mutually_exclusive_group(required=True)
    ranks.add_argument("--processes", type=int, default=0, help="one rank each")
    ranks.add_argument("--devices", type=int, default=0, help="made from GPU 0; use with --mps")
    parser.add_argument("--mps", action="store_true", help="run under a private MPS daemon")
    parser.add_argument("--timeout", type=float, default=600, help="seconds until all are killed")
    parser.add_argument("pytest", nargs="*", help="pytest's arguments, after --")
    options = vars(parser.parse_args())
    kind = "processes" if options["processes"] else "devices"
    signal.signal(signal.SIGTERM, lambda *_: cancelled.set())
    command = [sys.executable, "-m", "pytest", f"--ranks={kind}", *options.pop("pytest")]
    results = launch(command, **options)
    failed = any(result.returncode for result in results)
    print(transcript(results if failed else results[:1]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
