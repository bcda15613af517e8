"""Collectives on a device for each rank, against XLA's, and on a simulated link, against that."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import link, rivals
from benchmarks.calls import Contenders, chain, workload
from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.contenders import Program, Stated
from benchmarks.harness.placing import Devices, Mirrored, Processes, Site
from benchmarks.rivals import NCCL, XLA_KERNELS
from jax_custom_ar._measure import other_calls
from jax_custom_ar._measure.chains import NO_COMMAND_BUFFERS
from jax_custom_ar._measure.other_calls import PAIRS
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._measure.workloads import Arrays, Workload, fused, unfused

_ALL_REDUCES = ("sum", "norm")
_HALVES = ("reduce_scatter", "reduce_scatter_rms_norm", "all_gather", "rms_norm_all_gather")
_MOST_CALLS, _FEWEST_CALLS, _CHAIN_BYTES = 32, 4, 1 << 30
# A sample also holds the host's wait for its last run, which is spread over so many.
_RUNS = 16
# Of a loop around a pytree's calls, or the host's work on its buffers would set the pace.
_LEAF_TRIPS = 8
# A plain sum is cut into rows of any power of two from this many values on.
_PERIOD = 256
_OURS, _LINK = "ours", "the link"


def _nbytes(case: Case) -> int:
    return 2 * case.rows * case.columns


def _in_a_row(
    site: Site, case: Case, step: other_calls.Step, arrays: Arrays, **how: Any
) -> Program:
    """Calls on the same arrays, each after the last. A sample of the last one's rows is shown."""
    ranks, is_pytree = site.ranks, "leaves" in arrays
    calls = int(np.clip(_CHAIN_BYTES // _nbytes(case), _FEWEST_CALLS, _MOST_CALLS))
    calls = 2 if site.options.tiny else calls

    @jax.jit
    def call(own: Arrays, witness: Array) -> Any:
        results = step(own)
        if is_pytree:  # Reading an element of every leaf would take longer than their sum.
            return lax.optimization_barrier({"leaves": results}), witness, results[-1][None]
        if "residual" in own:
            own, results = own | {"residual": results[1]}, results[0]
        own, results = lax.optimization_barrier((own, jax.tree.leaves(results)))
        # XLA drops a result that nothing reads, barrier or not. One element keeps all of it.
        witness += sum(a[0, 0].astype(jnp.float32) for a in results)
        return own, witness, results[0][:: -(-len(results[0]) // 16)]

    def run(state: Any, _: None) -> Any:
        own, witness, shown = call(*state[:2])
        for _call in range(calls - 1):
            own, witness, _last = call(own, witness)
        return own, witness, shown

    def looped(state: Any, _: None) -> Any:
        first = run(state, None)
        return *lax.fori_loop(1, _LEAF_TRIPS, lambda _, s: run(s, None)[:2], first[:2]), first[2]

    mapped = ranks.map(looped if is_pytree else run)

    def state() -> Any:
        start = ranks.put((arrays, np.zeros(ranks.world, np.float32)))
        shown = jax.eval_shape(mapped, start, None)[2]
        return *start, ranks.put(np.zeros((ranks.world, *shown.shape[1:]), shown.dtype))

    units = calls * (_LEAF_TRIPS if is_pytree else 1)
    how |= {"tolerance": 0.02, "runs": 1 if site.options.tiny else _RUNS}
    return Program(mapped, None, units, state=state, shown=lambda s: s[2], **how)


def _against_nccl(strategy: str, case: Case, site: Site) -> Contenders:
    by_nccl = rivals.summing_by(NCCL, site)
    if case.pattern in _ALL_REDUCES:
        work = workload(case)
        return {
            NCCL: chain(site, work, unfused(work), 20, **by_nccl),
            _OURS: chain(site, work, fused(work, strategy), 20),
        }
    pair = PAIRS[case.pattern]
    arrays = other_calls.inputs(case.world, case.rows, case.columns, pair.reads)
    ours = functools.partial(pair.ours, strategy=strategy)
    return {
        NCCL: _in_a_row(site, case, pair.xla, arrays, like=None, **by_nccl),
        _OURS: _in_a_row(site, case, ours, arrays, like=NCCL),
    }


def _against_xla_kernels(case: Case, site: Site) -> Contenders:
    work, by_xla = workload(case), rivals.summing_by(XLA_KERNELS, site)
    return {
        XLA_KERNELS: chain(site, work, unfused(work), 20, **by_xla),
        _OURS: chain(site, work, fused(work), 20),
        # Before JAX 0.12, XLA's kernels cannot be in a CUDA graph.
        "ours, with no graph": chain(site, work, fused(work), 20, options=NO_COMMAND_BUFFERS),
    }


def _repeated(arrays: Arrays) -> Arrays:
    """As mirrored ranks need them: every rank's every row repeats a few values."""
    return {
        name: np.broadcast_to(np.resize(a.ravel()[:_PERIOD], a.shape[-1]), a.shape)
        for name, a in arrays.items()
    }


class _MirroredWork(Workload):
    def own(self) -> Arrays:
        return _repeated(super().own())


def _on_the_link(strategy: str, case: Case, site: Site) -> Contenders:
    halves = 2 if case.pattern in _ALL_REDUCES else 1
    least = link.Link(*site.options.link).us(halves * _nbytes(case) * (1 - 1 / case.world))
    found: Contenders = {_LINK: Stated(least, "calculated")}
    if case.pattern in _ALL_REDUCES:
        work = _MirroredWork(**vars(workload(case)))
        return found | {_OURS: chain(site, work, fused(work, strategy))}
    pair, on_one = PAIRS[case.pattern], Ranks(case.world)
    arrays, small = (
        _repeated(other_calls.inputs(case.world, rows, case.columns, pair.reads))
        for rows in (case.rows, case.world)
    )
    wanted = jax.jit(on_one.map(lambda own, _: pair.xla(own)))(on_one.put(small), None)
    row = np.asarray(jax.tree.leaves(wanted)[0][0, 0], np.float32)
    ours = functools.partial(pair.ours, strategy=strategy)
    return found | {_OURS: _in_a_row(site, case, ours, arrays, like=row)}


def _beside_published(case: Case, site: Site) -> Contenders:
    found = _on_the_link("deterministic", case, site)
    if us := rivals.published("h100_sxm", case.world, nccl=False).get(_nbytes(case)):
        found["the best published"] = Stated(us, "published")
    return found


# At 8,192 columns, 256 rows are 4 MiB.
BENCHMARKS = {
    "xla_kernels": Benchmark(
        "The fused call against XLA's own all-reduce kernels and its norm, from 8 KiB to 2 MiB.",
        Devices(),
        grid(["norm"], (2, 4), (1, 4, 16, 64, 256), [4096])
        # Eight ranks' blocks of XLA's kernel for longer messages may not fit on one GPU.
        + grid(["norm"], [8], (1, 4, 16, 64), [4096]),
        _against_xla_kernels,
        (XLA_KERNELS,),
    ),
    "short": Benchmark(
        "The other collectives against NCCL's and XLA's norm, from 32 KiB to 2 MiB.",
        Processes(),
        grid((*_HALVES, "sharded_rms_norm", "leaves"), [4], (4, 32, 256), [4096]),
        functools.partial(_against_nccl, "auto"),
        (NCCL,),
    ),
    "long": Benchmark(
        "Our kernels against NCCL's and XLA's norm, on as many multiprocessors, from 4 to 256 MiB.",
        Processes(even=True),
        grid((*_ALL_REDUCES, *_HALVES), (2, 4, 8), (256, 2048, 16384), [8192]),
        functools.partial(_against_nccl, "two_shot"),
        (NCCL,),
        goal=8,
        targets=(Target(NCCL, 0.85, 1.0),),
        figure="patterns",
    ),
    "link": Benchmark(
        "A check of the simulated link: the plain all-reduce against the link's own time, and "
        "against the best published time on H100s.",
        Mirrored(),
        grid(["sum"], (2, 4, 8), (1, 8, 64, 512, 2048), [4096]),
        _beside_published,
        (_LINK, "the best published"),
        floor=_LINK,
    ),
    "long_on_link": Benchmark(
        "Our kernels on 24 multiprocessors against the link's own time, from 16 to 256 MiB.",
        Mirrored(multiprocessors=24),
        grid((*_ALL_REDUCES, *_HALVES), (2, 4, 8), (1024, 4096, 16384), [8192]),
        functools.partial(_on_the_link, "two_shot"),
        (_LINK,),
        goal=10,
        targets=(Target(_LINK, 1.2),),
        figure="patterns",
        floor=_LINK,
    ),
}
