"""Holds a call's results against NumPy, against `psum` and XLA's norm, and against other ranks'."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable

import numpy as np

from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.workloads import (
    Fetched,
    Workload,
    WrongResult,
    fused,
    run_once,
    unfused,
)


@functools.cache
def _by_psum(ranks: Ranks, work: Workload) -> dict[str, np.ndarray]:
    results = run_once(ranks, work, unfused(work))
    return {name: parts[ranks.local_ranks[0]] for name, parts in results.items()}


def _worst_row(got: np.ndarray, wanted: np.ndarray) -> float:
    got, wanted = got.astype(np.float32), wanted.astype(np.float32)
    return float(np.max(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)))


def _against_psum(
    work: Workload, got: dict[str, np.ndarray], wanted: dict[str, np.ndarray], lossy: bool
) -> None:
    if work.quant:
        got = got | {"quant": work.dequantized(got["quant"], got.get("scales"))}
        wanted = wanted | {"quant": wanted["norm"]}
    for name in sorted(got.keys() & wanted.keys()):
        if not (error := _worst_row(got[name], wanted[name])) <= work.tolerance(name, lossy):
            raise WrongResult(f"a row of {name} is {error:.2g} away from psum's")


def _common(work: Workload, results: Fetched) -> Fetched:
    """The results that every rank must have, bit for bit."""
    return {k: v for k, v in results.items() if k != "residual" or not work.shard_residual}


def compare(
    ranks: Ranks, works: Iterable[Workload], strategy: str, lossy: bool, psum_on: Ranks
) -> list[str]:
    """What is wrong with `strategy` on each of `works`. A wrong result stops no process early."""
    problems, digests = [], {}
    for work in works:
        results = run_once(ranks, work, fused(work, strategy))
        plain = dataclasses.replace(work, keep_norm=False, shard_residual=False)
        wanted = _by_psum(
            psum_on, dataclasses.replace(plain, pattern="norm") if work.quant else plain
        )
        common = _common(work, results)
        digests[str(work)] = [
            [zlib.crc32(common[name][rank].tobytes()) for name in sorted(common)]
            for rank in ranks.local_ranks
        ]
        try:
            work.check(results, 1, lossy)
            first = {name: parts[ranks.local_ranks[0]] for name, parts in common.items()}
            _against_psum(work, first, wanted, lossy)
        except WrongResult as error:
            problems.append(f"{work}: {error}")
    everyone = ranks.rendezvous().exchange(digests).values()
    for name in digests:
        if len({tuple(digest) for process in everyone for digest in process[name]}) > 1:
            problems.append(f"{name}: the ranks' results differ in their bits")
    return problems
