"""What `bench` runs: the shapes of real models, and the baselines."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_custom_ar._measure.chains import Contender, links_for
from jax_custom_ar._measure.ranks import Ranks
from jax_custom_ar._measure.timing import Race
from jax_custom_ar._measure.workloads import Workload, fused, unfused

# Each model's hidden size, and the tokens in a step of each phase.
MODELS = {"llama3-8b": 4096, "llama3-70b": 8192, "deepseek-v3": 7168, "gpt-oss": 2880}
PHASES = {"decode": (1, 8, 32, 128), "prefill": (1024, 4096)}
BASELINES = {
    "psum": "lax.psum with XLA's default flags, then XLA's norm",
    "nccl": "lax.psum with NCCL forced, then XLA's norm",
    "unfused": "our plain all-reduce, then XLA's norm",
}
SHARED_GPU = "The ranks share one GPU, so these times and ratios include no link."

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


def links(ranks: Ranks, work: Workload, most: int) -> int:
    """A CPU call takes so long that a few are enough."""
    return links_for(work, most if ranks.device.platform == "gpu" else 4)


def race(ranks: Ranks, work: Workload, strategies: Sequence[str], baselines: Sequence[str]) -> Race:
    contenders = {
        name: Contender(work, fused(work, name), links(ranks, work, 64), lossy=name == "fp8_wire")
        for name in strategies
    }
    for name in baselines:
        step = unfused(work, "deterministic" if name == "unfused" else None)
        options = nccl_options() if name == "nccl" else {}
        contenders[name] = Contender(work, step, links(ranks, work, 20), options)
    return Race(ranks, contenders)
