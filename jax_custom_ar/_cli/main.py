"""Parses the command line, starts JAX and runs one command."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence

import jax

import jax_custom_ar as car
from jax_custom_ar._base import _compat
from jax_custom_ar._cli import arguments, bench, certify, demo, doctor, precompile, tune

_COMMANDS = {"demo": demo, "doctor": doctor, "bench": bench, "tune": tune, "certify": certify}
_COMMANDS["precompile"] = precompile
_CPU_DEVICES = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m jax_custom_ar", description=car.__doc__)
    parser.add_argument("--version", action="version", version=car.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        job = command.add_argument_group("several processes (run the same command in each)")
        job.add_argument(
            "--distributed",
            action="store_true",
            help="join a job that jax.distributed can detect, such as Slurm's or Open MPI's",
        )
        job.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
        job.add_argument("--processes", type=arguments.positive, help="how many there are")
        job.add_argument("--process-id", type=int, help="which one this is, from 0")
    return parser


def _start_jax(options: argparse.Namespace) -> None:
    job = (options.coordinator, options.processes, options.process_id)
    if options.distributed or job != (None, None, None):
        if None in job and not options.distributed:
            raise ValueError("pass all of --coordinator, --processes and --process-id")
        jax.distributed.initialize(*job)
    chosen = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not (chosen or jax.config.values["jax_num_cpu_devices"] > 0):
        # XLA's CPU collectives deadlock when devices outnumber the threads in its pool.
        os.environ.setdefault("PJRT_NPROC", "32")
        with contextlib.suppress(RuntimeError):  # A caller may have started JAX already.
            if not jax.distributed.is_initialized():
                jax.config.update("jax_num_cpu_devices", _CPU_DEVICES)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 if all is well, 1 after a failure, and 2 for bad input."""
    options = _parser().parse_args(argv)
    try:
        _start_jax(options)
        # Only the first process prints results, but the doctor looks at each one's machine.
        quiet = options.command != "doctor" and _compat.job()[0] > 0
        with contextlib.redirect_stdout(io.StringIO() if quiet else sys.stdout):
            return _COMMANDS[options.command].run(options)
    except (ValueError, OSError, RuntimeError) as error:
        print(f"{options.command}: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
