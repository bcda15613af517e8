"""A million calls of random sizes, dtypes and routes, with delays, each checked on the device.

  python -m tests.soak                       # four ranks in one launch
  python -m tests.soak --ranks processes     # a process each, under MPS if they share a GPU
  python -m tests.soak --ranks devices       # a device each, made from one GPU if need be

It fails on a wrong value, a timeout, or memory that grows.
"""

import argparse
import dataclasses
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_custom_ar as car
from tests import launch, many_devices, scenarios
from tests.support import routes, ways
from tests.support.cases import DTYPES
from tests.support.ways import AXIS

COLUMNS = (8, 64, 1000, 2880, 4096, 4096, 4099, 7168, 8192, 16384)
# Allocators and JAX's own threads come and go by this much.
SLACK = {"device bytes": 1 << 20, "descriptors": 4, "host bytes": 32 << 20}


def scramble(value):
    value = (value ^ value >> 15) * np.uint32(0x85EBCA6B)
    return (value ^ value >> 13) * np.uint32(0xC2B2AE35) >> 16


@dataclasses.dataclass(frozen=True)
class Draw:
    """One call. `kind` is "sum", "norm" or "fp8"."""

    route: routes.Route
    shape: tuple[int, int]
    dtype: str
    kind: str

    @classmethod
    def random(cls, rng, route, most_elements):
        columns = rng.choice([c for c in COLUMNS if c <= most_elements])
        rows = round(min(256, most_elements // columns) ** rng.random())
        kind = rng.choice(("sum", "norm", "fp8")[route.sharded :])
        return cls(route, (rows, columns), rng.choice(list(DTYPES)), kind)

    def is_wrong(self, step, offset):
        """Makes call `step`, with `offset` added to this rank's values, and checks its results.

        A call's values have one magnitude a rank, so every route sums them exactly, even in FP8.
        Their signs depend on the place and the step, so stale or misplaced data shows.
        """
        (rows, columns), dtype = self.shape, DTYPES[self.dtype]
        rank, world = lax.axis_index(AXIS).astype(np.uint32), lax.axis_size(AXIS)

        def signs(first_row=0, count=rows):
            row = first_row + lax.broadcasted_iota(np.uint32, (count, columns), 0)
            place = row * columns + lax.broadcasted_iota(np.uint32, (count, columns), 1)
            return jnp.where(row < rows, 1.0 - 2 * (scramble(place + (step << 12)) & 1), 0)

        def magnitude(rank):
            return 1 + scramble(16 * step + rank) % 16

        def differs(got, want):
            # Only float32 is fine enough to show the rounding of a norm or of an FP8 scale.
            return ~jnp.all(abs(got.astype(np.float32) - want) <= 1e-6 * abs(want))

        x = (signs() * (magnitude(rank) + offset)).astype(dtype)
        total = sum(map(magnitude, range(world)))
        if self.kind == "sum":
            return differs(car.all_reduce(x, AXIS, strategy=self.route.strategy), signs() * total)
        out = self.route.fused(x, eps=0.0, quant=car.FP8(0.5) if self.kind == "fp8" else None)
        kept = len(out.residual)
        norm = out.quant.astype(np.float32) / 2 if self.kind == "fp8" else out.norm
        residual = signs(rank * kept * self.route.sharded, kept) * total
        return differs(norm, signs()) | differs(out.residual, residual)


def program_of(draws, rounds, repeats):
    """Rounds of: one rank is held up, and then all `draws` run `repeats` times."""

    def calls(_, state):
        step, wrong = state
        for i, draw in enumerate(draws):
            # Each call waits for the last one's check, or XLA's CPU runtime would overlap them.
            wrong += draw.is_wrong(step + i, wrong < 0)
        return step + len(draws), wrong

    def one_round(_, state):
        step, wrong = state
        late = scramble(step) % lax.axis_size(AXIS) == lax.axis_index(AXIS)
        wrong = routes.busy(wrong, jnp.where(late, scramble(step + 1) % 4, 0).astype(np.int32))
        return lax.fori_loop(0, repeats, calls, (step, wrong))

    return lambda *state: lax.fori_loop(0, rounds, one_round, state)


def memory_in_use():
    stats = [device.memory_stats() or {} for device in jax.local_devices()]
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "device bytes": sum(s.get("bytes_in_use", 0) for s in stats),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "host bytes": resident_pages * os.sysconf("SC_PAGE_SIZE"),
    }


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
        fn = program_of([Draw.random(rng, route, most_elements) for route in mix], rounds, repeats)
        lowered.append(routes.lower_for(group, mix, fn, (state, ()), donate_argnums=0))
    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(lambda program: program.compile(), lowered))
    each = rounds * repeats * len(mix)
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
        f"{runs * each:,} calls of {programs * len(mix)} kinds on {group.world} ranks in "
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
    if options.ranks == "devices":
        jax.config.update("jax_num_cpu_devices", options.world)
    way = scenarios.begin(options.kernels, options.ranks)
    group = ways.Ranks(way, options.world, multicast=True, workspace_bytes=options.world << 21)
    small = {} if on_gpu else {"rounds": 1, "repeats": 1, "most_elements": 8192}
    print(soak(group, options.calls, options.seed, **small))
    return 0


if __name__ == "__main__":
    sys.exit(main())
