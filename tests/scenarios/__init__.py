"""Programs that tests start as separate processes, because they begin afresh, die or exit.

Each is `python -m tests.scenarios.NAME KERNELS RANKS [ARGUMENT ...]`, and makes its own assertions.
"""

import os
import sys

import jax
import pytest

from tests import launch
from tests.support import ways

# A scenario that brings its own ranks runs from this way alone, which is never under MPS.
ONCE = pytest.mark.needs(kernels=("emulated", "cuda"), ranks="vmap")
_PASSED = "the scenario passed"


def start_processes(way, name, *arguments, processes=0, ranks=None, **options):
    """Runs a scenario on the ranks of `way`, or on `processes`, and returns what `launch` does."""
    ranks = "processes" if processes else ranks or way.ranks
    command = [sys.executable, "-m", f"tests.scenarios.{name}", way.kernels, ranks]
    options = {"timeout": 120 if way.kernels == "cuda" else 240} | options
    return launch.launch([*command, *map(str, arguments)], processes=processes, **options)


def run(way, name, *arguments, **options):
    """As `start_processes`, but asserts that all passed, and returns the first one's output."""
    results = start_processes(way, name, *arguments, **options)
    assert_passed(results)
    return results[0].stdout


def assert_passed(results):
    failed = [result for result in results if result.returncode or _PASSED not in result.stdout]
    # Reports keep the start of a message, and a traceback ends with its cause.
    assert not failed, f"{failed[0].stdout[-600:]}\n{launch.transcript(results)}"


def begin(kernels=None, ranks=None):
    """In the scenario: sets JAX up as the command line says, and returns the way."""
    way = ways.Way(ranks or sys.argv[2], kernels or sys.argv[1])
    platforms = "cpu"
    if way.kernels == "cuda":
        platforms = "cuda" if way.ranks == "processes" else "cuda,cpu"
    os.environ.setdefault("PJRT_NPROC", "32")
    jax.config.update("jax_platforms", platforms)
    if way.ranks == "processes":
        launch.join()
    if way.kernels == "emulated":
        from tests import emulator

        emulator.install()
    return way


def passed():
    print(_PASSED, flush=True)
