"""A million calls of random sizes, dtypes and routes, with delays, each checked on the device.

  python -m tests.soak                       # four ranks in one launch
  python -m tests.soak --ranks processes     # a process each, under MPS if they share a GPU
  python -m tests.soak --ranks devices       # a device each, made from one GPU if need be

It fails on a wrong value, a timeout, or memory that grows.
"""

import argparse
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from jax_custom_ar._base import _config
from jax_custom_ar._measure.soak import Draw, program_of
from tests import launch, many_devices, scenarios
from tests.support import routes, ways

# Allocators and JAX's own threads come and go by this much.
SLACK = {"device bytes": 1 << 20, "descriptors": 4, "host bytes": 32 << 20}


def memory_in_use():
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "device bytes": sum(s.get("bytes_in_use", 0) for s in stats),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "host bytes": resident_pages * os.sysconf("SC_PAGE_SIZE"),
    }


def draw_for(route, rng, most_elements):
    """The pipelined exchange takes only rows of whole words, and none of the longest."""
    while True:
        draw = Draw.random(rng, route.strategy, route.sharded, most_elements)
        if route.exchange != "pipelined" or (draw.shape[1] % 8 == 0 and draw.shape[1] <= 4096):
            return draw


def soak(group, calls, seed=0, programs=10, rounds=4, repeats=8, most_elements=1 << 18):
    """Makes at least `calls` calls, and returns a summary. All ranks draw the same ones."""
    rng, own_rng = random.Random(seed), random.Random(seed + 1 + jax.process_index())
    state, _ = group.put([np.zeros(group.world, np.uint32), np.zeros(group.world, np.float32)])
    lowered = []
    for index in range(programs):
        # Each route takes its turn as the one that follows the delay.
        mix = routes.mixes(group)[index % 2]
        first = mix.pop(index // 2 % len(mix))
        mix = [first, *rng.sample(mix, len(mix))]
        draws = [draw_for(route, rng, most_elements) for route in mix]
        draws += Draw.overlapping(rng, most_elements)
        fn = program_of(draws, rounds, repeats)
        with _config.overridden(OVERLAP="1"):
            lowered.append(routes.lower_for(group, mix, fn, (state, ()), donate_argnums=0))
    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(lambda program: program.compile(), lowered))
    each = rounds * repeats * len(draws)
    runs = max(-(-calls // each), 2 * programs)

    started = time.monotonic()
    with group.kernels_ran(runs * each):
        for run in range(runs):
            # Every program has run twice by the time that memory is first measured.
            program = compiled[run % programs] if run < 2 * programs else rng.choice(compiled)
            state = program(state, ())
            if own_rng.random() < 0.02:
                time.sleep(own_rng.random() / 500)
            if run % 256 == 255 or run in (2 * programs - 1, runs - 1):
                # On the CPU a fetched array is a view, and would keep the state from being donated.
                steps, wrong = map(np.copy, group.fetch(state))
                assert not wrong.any(), f"the ranks had {wrong} wrong calls among {steps[0]}"
            if run == 2 * programs - 1:
                settled = memory_in_use()
    assert (steps == runs * each).all()
    growth = {name: value - settled[name] for name, value in memory_in_use().items()}
    assert all(growth[name] <= SLACK[name] for name in SLACK), f"memory grew: {growth}"
    return (
        f"{runs * each:,} calls of {programs * len(draws)} kinds on {group.world} ranks in "
        f"{time.monotonic() - started:.1f} s: none wrong, no timeout; growth {growth}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", choices=("vmap", "processes", "devices"), default="vmap")
    parser.add_argument("--kernels", choices=routes.KERNELS, default="cuda")
    parser.add_argument("--world", type=int, choices=range(2, 17), default=4, metavar="2..16")
    parser.add_argument("--calls", type=int, default=1_000_000, help="at least this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=float, default=600, help="seconds until ranks are killed")
    options = parser.parse_args()

    on_gpu = options.kernels == "cuda"
    shared = on_gpu and options.ranks != "vmap" and launch.find_gpus()[0] < options.world
    is_child = {launch.PROCESS_VARIABLE, many_devices.VARIABLE} & os.environ.keys()
    if not is_child and (shared or options.ranks == "processes"):
        command = [sys.executable, "-m", "tests.soak", *sys.argv[1:]]
        ranks = {options.ranks: options.world}
        results = launch.launch(command, mps=shared, timeout=options.limit, **ranks)
        print(launch.transcript(results))
        return int(any(result.returncode for result in results))

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_CUSTOM_AR_MATMULS", "on")
    if options.ranks == "devices":
        jax.config.update("jax_num_cpu_devices", options.world)
    way = scenarios.begin(options.kernels, options.ranks)
    group = ways.Ranks(way, options.world, multicast=True, workspace_bytes=options.world << 21)
    small = {} if on_gpu else {"rounds": 1, "repeats": 1, "most_elements": 8192}
    print(soak(group, options.calls, options.seed, **small))
    return 0


if __name__ == "__main__":
    sys.exit(main())
