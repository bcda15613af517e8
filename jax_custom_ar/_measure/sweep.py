"""What the commands run: the shapes of real models, the baselines, and each exchange."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

import jax_custom_ar as car
from jax_custom_ar._measure import nccl
from jax_custom_ar._measure.chains import Chain, links_for
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.timing import Race
from jax_custom_ar._measure.workloads import Workload, fused, unfused
from jax_custom_ar._planner._exchanges import EXCHANGES, NAMED
from jax_custom_ar._planner._strategies import Request, choose

# Each model's hidden size, and the tokens in a step of each phase.
MODELS = {"llama3-8b": 4096, "llama3-70b": 8192, "deepseek-v3": 7168, "gpt-oss": 2880}
PHASES = {"decode": (1, 8, 32, 128), "prefill": (1024, 4096)}
BASELINES = {
    "psum": "lax.psum with XLA's default flags, then XLA's norm",
    "nccl": "lax.psum with NCCL forced, then XLA's norm",
    "unfused": "our plain all-reduce, then XLA's norm",
}
SHARED_GPU = "The ranks share one GPU, so these times and ratios include no link."
NO_PSUM = "NCCL lets ranks share a GPU only from version 2.30 on, and with a process for each"

# What turns XLA's own all-reduce kernels off, in newer and in older releases.
_NCCL_OPTIONS: tuple[dict[str, Any], ...] = (
    {"xla_gpu_experimental_use_collective_kernels": ""},
    {"xla_gpu_unsupported_use_all_reduce_one_shot_kernel": False},
)


@functools.cache
def nccl_options() -> dict[str, Any]:
    for options in _NCCL_OPTIONS:
        try:
            jax.jit(lambda x: x + 1).lower(0.0).compile(options)
        except RuntimeError:
            continue
        return options
    raise ValueError(
        f"jax {jax.__version__} has no known option that forces NCCL; pass --baselines psum"
    )


def favouring(exchange: str, topology: car.Topology) -> car.Topology:
    """The same group with a table by which a strategy of two variants picks `exchange`."""
    times = {e.id: dict.fromkeys((1, 2), 1 if e.id == exchange else 10) for e in NAMED}
    table = car.Tuning.from_measurements(topology.card, topology.world, topology.link, times)
    return dataclasses.replace(topology, tuning=table)


def obstacle(ranks: Ranks, connection: car.Connection, exchange: str) -> str:
    """Why these ranks cannot run `exchange`, or nothing."""
    record = EXCHANGES[exchange]
    plan = choose(favouring(exchange, connection.topology), Request(record.strategy, columns=8))
    if plan.exchange is not record:
        return plan.reason if plan.fallback else "it needs two equal NUMA islands on PCIe"
    if not (record.ours or ranks.has_psum(connection)):
        return NO_PSUM
    return ""


def links(ranks: Ranks, work: Workload, most: int) -> int:
    """A CPU call takes so long that a few are enough."""
    return links_for(work, most if ranks.device.platform == "gpu" else 4)


def race(ranks: Ranks, work: Workload, strategies: Sequence[str], baselines: Sequence[str]) -> Race:
    contenders = {
        name: Chain(work, fused(work, name), links(ranks, work, 64), lossy=name == "fp8_wire")
        for name in strategies
    }
    for name in baselines:
        step = unfused(work, "deterministic" if name == "unfused" else None)
        options = nccl_options() if name == "nccl" else {}
        if name != "unfused" and nccl.shares_gpu():
            options = options | nccl.IN_COMMAND_BUFFERS
        contenders[name] = Chain(work, step, links(ranks, work, 20), options)
    return Race(ranks, work.case, contenders)
