"""What is not timed: the cost model's projection for a node, and the lossy exchange's error."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks import rivals
from benchmarks.calls import Contenders
from benchmarks.harness.benchmark import Benchmark, grid
from benchmarks.harness.contenders import Program, Stated
from benchmarks.harness.placing import Host, Site, Vmap
from examples import checkpoint, llama
from examples.ranks import Ranks
from jax_custom_ar import Topology
from jax_custom_ar._measure.timing import Case
from jax_custom_ar._planner._cost_model import predict_us, separate_epilogue_us

_REFERENCE = Path(__file__).parents[1] / "tests/data/smollm2_reference.json"
# From JAX 0.12 on, XLA's own kernels take messages of up to so many bytes over all ranks.
_XLA_KERNEL_BYTES = 32 << 20


def _projection(case: Case, site: Site) -> Contenders:
    world, size = case.world, 2 * case.rows * case.columns
    node, norm = Topology(world, "nvswitch", card="NVIDIA H100"), separate_epilogue_us(size)
    projected = {f"fused {e}": predict_us(e, world, size, node) for e in ("one_shot", "two_shot")}
    projected["NCCL and a norm"] = predict_us("psum", world, size, node) + norm
    if size * world <= _XLA_KERNEL_BYTES:
        projected["XLA's kernels and a norm"] = rivals.xla_kernels_us(world, size) + norm
    found: Contenders = {name: Stated(us, "projected") for name, us in projected.items()}
    for name, nccl in (("published, best library", False), ("published, NCCL", True)):
        if us := rivals.published("h100_sxm", world, nccl=nccl).get(size):
            found[name] = Stated(us, "published")
    return found


def _logits(case: Case, site: Site) -> Contenders:
    reference, ranks = json.loads(_REFERENCE.read_text()), Ranks(3)
    tokens = jnp.array([reference["prompt_tokens"] + reference["greedy_tokens"]])

    def program(dtype: str, strategy: str, like: str | None) -> Program:
        config, params = checkpoint.load(checkpoint.locate(reference["model"]), np.dtype(dtype))
        forward = llama.parallel_forward(config, llama.Fused(strategy), ranks)

        def step(_: Any, params: Any) -> Any:
            return forward(params, tokens, None, 0)[0]

        return Program(step, ranks.place(params, llama.param_specs(config)), 1, like, tolerance=0.2)

    found: Contenders = {"float32": program("float32", "deterministic", None)}
    return found | {s: program("bfloat16", s, "float32") for s in ("deterministic", "fp8_wire")}


BENCHMARKS = {
    "projection": Benchmark(
        "The cost model's projection for 8 H100s, beside the published timings of a plain "
        "all-reduce that it is fitted to.",
        Host(),
        grid(["norm"], [8], (1, 4, 16, 64, 256, 1024, 4096), [4096]),
        _projection,
        figure="us",
    ),
    "fp8_wire_error": Benchmark(
        "The relative error of SmolLM2-135M's bfloat16 logits against exact float32, by strategy.",
        Vmap(),
        grid(["logits"], [3], [38], [576]),
        _logits,
        figure="error",
    ),
}
