"""`certify` on the tests' ranks, with any of its steps sabotaged in the last process.

python -m tests.scenarios.certify KERNELS RANKS STEP[=FAULT],... [certify's arguments]

Only the named steps run, or all if that argument is "all".
"""

import getpass
import os
import socket
import sys
import time

import jax

from jax_custom_ar._cli import main
from jax_custom_ar._cli.certify import steps
from jax_custom_ar._measure import chains, comparison, workloads
from tests import emulator, launch

KERNELS, RANKS, CHOSEN = sys.argv[1:4]
FAULTS = dict(step.partition("=")[::2] for step in CHOSEN.split(","))
INSTALLED = []


def doubled(work, strategy):
    step = workloads.fused(work, strategy)
    return lambda own, common: step(own | {"x": 2 * own["x"]}, common)


def sabotaged(order, perform=steps.perform):
    if KERNELS == "emulated" and not INSTALLED:
        INSTALLED.append(True)
        emulator.install()
        # Times on a busy CPU are noise, and may be negative.
        chains.Chains.sample = lambda runner: {"host": 1.0}
    fault = FAULTS.get(order.name)
    comparison.fused = doubled if fault == "wrong" else workloads.fused
    if jax.process_index() == jax.process_count() - 1:
        if fault == "hang":
            time.sleep(3600)
        if fault == "crash":
            print(f"{getpass.getuser()}@{socket.gethostname()} lost {os.getcwd()}/x", flush=True)
            os.abort()
    return perform(order)


if __name__ == "__main__":
    if RANKS == "processes":
        launch.join()
    if CHOSEN != "all":
        steps.NAMES = list(FAULTS)
    sys.exit(main.main(["certify", *sys.argv[4:]]))
# `multiprocessing` imports this file in the worker.
steps.perform = sabotaged
