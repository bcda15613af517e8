"""Single calls from JAX, with all ranks in one launch on one device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_custom_ar as car
from benchmarks import empty_kernel, models
from benchmarks.harness.benchmark import Benchmark, Target, grid
from benchmarks.harness.contenders import Program
from benchmarks.harness.placing import Site, Vmap
from jax_custom_ar._measure import sweep
from jax_custom_ar._measure.chains import NO_COMMAND_BUFFERS, Chain
from jax_custom_ar._measure.timing import Case, Contender
from jax_custom_ar._measure.workloads import Arrays, Step, Workload, fused, unfused

Contenders = dict[str, Contender]
_WIDE_WEIGHT = "float32 weight"
# A backward benchmark's calls, and the arrays that one must move: x, the residual and both results,
# then both cotangents, the norm's input and its gradient.
_CALLS, _PASSES = 8, 8
_SAMPLE_BYTES, _COPIED_BYTES = 100e9, 512 << 20


class _WithFloat32Weight(Workload):
    def common(self) -> Arrays:
        return {name: weight.astype("float32") for name, weight in super().common().items()}


def workload(case: Case, pattern: str = "", **more: Any) -> Workload:
    return Workload(
        pattern or case.pattern, case.world, case.rows, case.columns, case.dtype, **more
    )


def chain(site: Site, work: Workload, step: Step, links: int = 64, **more: Any) -> Chain:
    return Chain(work, step, sweep.links(site.ranks, work, links), **more)


def _norm(case: Case, site: Site) -> Contenders:
    work = workload(case)
    if case.pattern == _WIDE_WEIGHT:
        work = _WithFloat32Weight(**vars(workload(case, "norm")))
    # A call of a µs or two is lost in the host's jitter unless its chain is long.
    links = 256 if work.nbytes <= 4 << 20 else 20
    steps = {"rms_norm": fused(work), "XLA": unfused(work)}
    return {name: chain(site, work, step, links) for name, step in steps.items()}


def _there_and_back(norm: models.Norm, _: Any, both: Any) -> Any:
    def stream(xs: list[Array], weights: list[Array], residual: Array) -> Any:
        norms = []
        for x, weight in zip(xs, weights, strict=True):
            # As a model's matmuls would, this keeps XLA from fusing one call with the next.
            y, residual = lax.optimization_barrier(norm(x, residual, weight))
            norms.append(y)
        return norms, residual

    (norms, _), backward = jax.vjp(stream, *both[0])
    return backward(both[1])[:2], norms


def _first_gradients(state: Any) -> Array:
    """They depend on all the other calls. The weight's is a sum over rows, so it is scaled down."""
    (dx, *_), (dweight, *_) = state[0]
    return jnp.stack([dx[-1], dweight * len(dx) ** -0.5])


def _backward(case: Case, site: Site) -> Contenders:
    keys = iter(jax.random.split(jax.random.key(0), 3 * _CALLS + 3))

    def drawn(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
        return jax.random.normal(next(keys), shape, dtype)

    shape = case.rows, case.columns
    xs, dys = ([drawn(*shape) for _ in range(_CALLS)] for _ in range(2))
    weights = [drawn(case.columns, dtype=jnp.float32) for _ in range(_CALLS)]
    both, moved = ((xs, weights, drawn(*shape)), (dys, drawn(*shape))), _PASSES * xs[0].nbytes
    how: Arrays = {"shown": _first_gradients, "tolerance": 0.02}
    how["runs"] = int(np.clip(_SAMPLE_BYTES / (_CALLS * moved), 1, 64))
    found: Contenders = {
        name: Program(functools.partial(_there_and_back, norm), both, _CALLS, like, **how)
        for name, norm, like in (
            ("XLA", models.xla_norm, None),
            ("rms_norm", models.our_norm, "XLA"),
        )
    }
    x = drawn(1024 if site.options.tiny else _COPIED_BYTES // 4, dtype=jnp.float32)
    for name, copy in (("XLA's kernel", jnp.negative), ("the driver's copy", jnp.copy)):
        found[f"its bytes: {name}"] = Program(
            lambda _, x, copy=copy: copy(x),  # type: ignore[misc]
            x,
            2 * x.nbytes / moved,
            np.asarray(copy(x[-64:])),
            shown=lambda copied: copied[-64:],
            runs=64,
        )
    return found


def _fusion(case: Case, site: Site) -> Contenders:
    work, plain = workload(case), workload(case, "sum")
    return {
        "fused": chain(site, work, fused(work, "one_shot")),
        "our plain all-reduce": chain(site, plain, fused(plain, "one_shot")),
        "that and XLA's norm": chain(site, work, unfused(work, "one_shot")),
    }


def _experts(case: Case, site: Site) -> Contenders:
    work = workload(case, "norm", source=case.pattern)
    # Long chains, because the two differ by less than the host's jitter in a short one.
    return {
        name: chain(site, work, fused(work, xla_source=apart), 192)
        for name, apart in (("one call", False), ("XLA's sum first", True))
    }


def _exchanges(case: Case, site: Site) -> Contenders:
    work = workload(case)
    sharded = dataclasses.replace(work, shard_residual=True)
    halves = tuple(range(case.world // 2)), tuple(range(case.world // 2, case.world))
    found: Contenders = {
        name: chain(site, work, fused(work, name), lossy=name == "fp8_wire")
        for name in ("one_shot", "one_shot_pull", "two_shot", "multicast", "fp8_wire")
    }
    found["sharded residual"] = chain(site, sharded, fused(sharded, "two_shot"))
    if case.world >= 4 and case.world % 2 == 0:
        islands = car.Topology(case.world, "pcie", islands=halves)
        found["fp8_wire on islands"] = dataclasses.replace(found["fp8_wire"], topology=islands)  # type: ignore[type-var]
    return found


def _host(case: Case, site: Site) -> Contenders:
    work = workload(case)
    ours = chain(site, work, fused(work, "one_shot"), options=NO_COMMAND_BUFFERS, host_clock=True)
    return {"ours": ours, "an empty kernel": empty_kernel.chain(work, ours.links)}


BENCHMARKS = {
    "norm": Benchmark(
        "`rms_norm` with a residual against XLA's code, from 64 to 16,384 columns.",
        Vmap(),
        grid(("norm", _WIDE_WEIGHT), [1], (1, 32, 4096, 65536), (64, 128, 512))
        + grid(("norm", _WIDE_WEIGHT), [1], (1, 300, 8192), (1024, 3584, 16384))
        + grid(("fp8", "nvfp4"), [1], (1, 128, 8192), (4096, 7168)),
        _norm,
        ("XLA",),
        goal=5,
        targets=(Target("XLA", worst=1.0),),
    ),
    "backward": Benchmark(
        "`rms_norm` forwards and backwards, against XLA's code and a copy of the eight arrays that "
        "must move.",
        Vmap(),
        grid(["backward"], [1], (2048, 8192), (4096, 8192)),
        _backward,
        ("XLA", "its bytes"),
        goal=5,
        targets=(Target("its bytes", 1.14),),
    ),
    "fusion": Benchmark(
        "Fused one-shot against our plain all-reduce, alone and with XLA's norm after it.",
        Vmap(),
        [c for c in grid(["norm"], (2, 4, 8), (1, 4, 16), (4096, 8192)) if c.world * c.rows <= 32],
        _fusion,
        ("our plain all-reduce", "that and XLA's norm"),
    ),
    "experts": Benchmark(
        "`ExpertSum` and `ExpertGather` of 8 experts, against XLA's weighted sum and our call.",
        Vmap(),
        grid(("expert_sum", "expert_gather"), [2], (1, 4, 16, 32, 64, 128), [7168]),
        _experts,
        ("XLA's sum first",),
    ),
    "exchanges": Benchmark(
        "Each exchange. Unicast stands in for multicast, and `fp8_wire` has no link to gain on.",
        Vmap(multicast=True),
        grid(["norm"], [4], (4, 512), [8192]),
        _exchanges,
        figure="us",
    ),
    "host": Benchmark(
        "The host's cost of a call outside command buffers, beside an empty FFI kernel's.",
        Vmap(),
        grid(["norm"], (1, 2), [1], [1024]),
        _host,
        ("an empty kernel",),
        figure="us",
    ),
}
