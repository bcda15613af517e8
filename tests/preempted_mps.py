"""Counts wrong runs under MPS, while a program outside MPS keeps taking the GPU.

  python -m tests.preempted_mps [--trials N]

It tries a program of XLA's kernels alone and one with our calls, with XLA's dependent launches on
and off. It fails if anything is wrong with them off.
"""

import argparse
import contextlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_custom_ar as car
from tests import launch, scenarios
from tests.support import routes, ways
from tests.support.oracle import BF16, F32

WORLD, SHAPE, RUNS = 4, (1024, 4096), 16
INTRUDER = """
import jax, jax.numpy as jnp, time
a = jnp.ones((4096, 4096), jnp.bfloat16)
while True:
    (a @ a).block_until_ready()
    time.sleep(0.001)
"""


def program(with_our_calls):
    def fn(wrong, step):
        rank = lax.axis_index(ways.AXIS)
        for i, route in enumerate(routes.MIXES[0]):
            want = 6 + 4 * ((step + i) % 32)
            x = jnp.full(SHAPE, rank + (step + i) % 32 + wrong, BF16)
            if with_our_calls:
                total = route.total(x, want)
                doubled = car.rms_norm(total, residual=total).residual
            else:
                total = lax.optimization_barrier(4 * (lax.optimization_barrier(x) - rank) + 6)
                doubled = lax.optimization_barrier(total + total)
            wrong += jnp.sum((doubled != 2 * want) | (total != want), dtype=F32)
        return wrong

    return fn


def one_rank(trials):
    """Prints how many trials went wrong on this rank, and returns whether any did."""
    way = scenarios.begin("cuda", "processes")
    group = ways.Ranks(way, WORLD, multicast=True, workspace_bytes=96 << 20)
    zero, _ = group.put([np.zeros(WORLD, F32)])
    steps = [group.put((), [np.int32(5 * run)])[1] for run in range(RUNS)]
    counts = {}
    for name, mix in (("XLA alone", ()), ("our calls", routes.MIXES[0])):
        compiled = routes.compile_for(group, mix, program(bool(mix)), (zero, steps[0]))
        counts[name] = 0
        for _ in range(trials):
            own = zero
            for step in steps:
                own = (compiled(own, step),)
            counts[name] += bool(np.any(group.fetch(own[0])))
    group.connection.check()
    print(f"wrong in {trials} trials of {RUNS} runs: {counts}")
    routes.rendezvous(group)
    return any(counts.values())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if launch.PROCESS_VARIABLE in os.environ:
        wrong = one_rank(options.trials)
        jax.distributed.shutdown()
        return int(wrong)

    with contextlib.ExitStack() as cleanup:
        intruder = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", INTRUDER]))
        cleanup.callback(intruder.kill)
        for dependent in ("true", "false"):
            flags = f"--xla_gpu_shard_autotuning=false --xla_gpu_enable_pdl={dependent}"
            results = launch.launch(
                [sys.executable, "-m", "tests.preempted_mps", *sys.argv[1:]],
                processes=WORLD,
                mps=True,
                timeout=30 + options.trials / 5,
                variables={"XLA_FLAGS": flags},
            )
            print(flags.split()[-1])
            for result in results:
                found = [line for line in result.stdout.splitlines() if line.startswith("wrong in")]
                print(" ", found[0] if found else result.stdout[-1000:], flush=True)
        if intruder.poll() is not None:
            sys.exit("the program outside MPS ended early, so nothing was preempted")
    return int(any(result.returncode for result in results))


if __name__ == "__main__":
    sys.exit(main())
