"""XLA's two ways to sum, and other libraries' published timings."""

import csv
import functools
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness.placing import Site
from jax_custom_ar._measure import sweep
from jax_custom_ar._measure.workloads import WrongResult

NCCL, XLA_KERNELS = "NCCL", "XLA's kernels"
PUBLISHED = Path(__file__).parent / "data" / "published_allreduce_us.csv"


def _require_xla_kernels(text: str) -> None:
    # Older releases mark a sum as theirs, and may still hand it to NCCL as it runs.
    if jax.__version_info__ < (0, 11):
        raise WrongResult("only from JAX 0.11 on does a program show that XLA's kernels run")
    if "__triton_collective" not in text or "KERNEL_STRATEGY_DEFAULT" in text:
        raise WrongResult(
            "XLA left a sum to NCCL; its kernels need Hopper or later, an active NVLink, 2, 4 or 8 "
            "ranks, and a short message"
        )


def summing_by(rival: str, site: Site) -> dict[str, Any]:
    """The keywords of a contender whose sums are that rival's. Off GPUs there is only one way."""
    if site.ranks.device.platform != "gpu":
        return {}
    return {"options": sweep.nccl_options()} if rival == NCCL else {"inspect": _require_xla_kernels}


def xla_kernels_us(world: int, nbytes: int) -> float:
    """By XLA's own model of them on H100s, in its sol_gpu_cost_model.cc and that one's test.

    It leaves out their copy into scratch memory, and the latency of their remote reads.
    """
    launch, barrier, bytes_a_us = 1.0, 1.5, 360e3
    if nbytes * world <= 2 << 20:
        return launch + barrier + (world - 1) * nbytes / bytes_a_us
    return launch + 2 * (barrier + (world - 1) / world * nbytes / bytes_a_us)


@functools.cache
def published(system: str, world: int, *, nccl: bool) -> dict[int, float]:
    """µs of a plain all-reduce by its bytes: NCCL's, or the best of the other libraries'."""
    best: dict[int, float] = {}
    with PUBLISHED.open(newline="") as file:
        for row in csv.DictReader(file):
            here = row["system"] == system and int(row["world"]) == world
            if here and row["source"].startswith("nccl") == nccl:
                size, us = int(row["bytes"]), float(row["us"])
                best[size] = min(us, best.get(size, us))
    return best
